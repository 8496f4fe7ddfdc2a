from .check import Check


class TraceErrors(Check):
    kind = "trace-error"

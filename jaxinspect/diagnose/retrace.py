from .check import Check


class Retraces(Check):
    kind = "retrace"

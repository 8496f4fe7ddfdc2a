from .check import Check


class CallbackFaults(Check):
    kind = "callback"

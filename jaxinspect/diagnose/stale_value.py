from .check import Check


class StaleValues(Check):
    kind = "stale-value"

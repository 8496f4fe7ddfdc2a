from .check import Check


class Nonfinite(Check):
    kind = "nonfinite"

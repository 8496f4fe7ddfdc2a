from .check import Check


class ZeroGradients(Check):
    kind = "zero-gradient"

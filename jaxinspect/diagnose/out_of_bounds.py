from .check import Check


class OutOfBounds(Check):
    kind = "out-of-bounds"

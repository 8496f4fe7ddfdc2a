from .check import Check


class Leaks(Check):
    kind = "leak"

from .check import Check


class Bloat(Check):
    kind = "bloat"

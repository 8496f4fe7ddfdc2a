from .check import Check


class Donations(Check):
    kind = "donation"

from .check import Check


class WrongGradients(Check):
    kind = "wrong-gradient"

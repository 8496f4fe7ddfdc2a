from .check import Check


class KeyReuse(Check):
    kind = "key-reuse"

"""Decides which statements become parts of the expressions that read them."""

import re
from collections import Counter

from .ir import Function, Statement

_MAX_PARTS, _MAX_LENGTH = 10, 80


def hosts_in(function: Function) -> dict[int, int]:
    """The statements that become parts of others, each with the position of that other."""
    statements = function.statements
    reads = Counter(function.results)
    for statement in statements:
        repeats = Counter(re.findall(r"\b_(\d+)\b", statement.template))
        for number, operand in enumerate(statement.operands):
            reads.update(dict.fromkeys(operand.lineage(), max(repeats[str(number)], 1)))
    makers = {x.targets[0]: index for index, x in enumerate(statements) if len(x.targets) == 1}
    hosts, parts, lengths = {}, [1] * len(statements), [len(x.template) for x in statements]
    for index, host in enumerate(statements):
        for operand in host.operands[host.kind == "accumulation" :]:
            at = makers.get(operand)
            if at is None or reads[operand] != 1 or not _may_join(statements[at], host):
                continue
            if host.kind == "block" or (
                parts[index] + parts[at] <= _MAX_PARTS
                and lengths[index] + lengths[at] <= _MAX_LENGTH
            ):
                hosts[at] = index
                parts[index] += parts[at]
                lengths[index] += lengths[at]
    return hosts


def _may_join(part: Statement, host: Statement) -> bool:
    (symbol,) = part.targets
    if part.has_effects or part.kind not in ("expression", "call") or symbol.is_assigned:
        return False
    if host.kind == "pack":
        return part.node is None and part.kind != "call" and not host.targets[0].is_saved
    if is_loop(host) or "lambda" in host.template:
        # Only a loop's starting values are worked out once.
        slot = host.operands.index(symbol)
        if not re.search(rf"^_t\d+ = _{slot}$", host.template, re.MULTILINE):
            return False
    is_same_line = (
        part.location == host.location or not part.operands
    ) and part.is_backward == host.is_backward
    return is_same_line and symbol.prefix in ("", *[x.prefix for x in host.targets[:1]])


def is_loop(statement: Statement) -> bool:
    return statement.kind == "block" and "for i in " in statement.template


def root_of(hosts: dict[int, int], index: int) -> int:
    while index in hosts:
        index = hosts[index]
    return index

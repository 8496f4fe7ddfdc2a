"""The text of advice on memory."""

from collections.abc import Sequence

from ..model.memory import Advice, Memory
from ..model.text import printable
from . import units


def advice_text(memory: Memory, budget: float | None, tried: int, advice: Sequence[Advice]) -> str:
    now = f"{memory.name} needs {units.size(memory.peak_bytes)} on {memory.backend}"
    if budget is not None and memory.peak_bytes <= budget:
        return printable(f"{now}, which is within {units.size(budget)}.")
    if not advice:
        reasons = {
            0: "no large part of it can be checkpointed or donated",
            1: "the one change that was compiled does not lower that",
        }
        why = reasons.get(tried, f"none of the {tried} changes that were compiled lowers that")
        return printable(f"{now}, and {why}. Make its largest arrays smaller, or shard them.")
    lines = [f"{now}. Compiled with each change, it needs:"]
    for x in advice:
        fits = "  fits" if budget is not None and x.peak_bytes <= budget else ""
        lines.append(f"{units.size(x.peak_bytes):>9}{fits}  {extra_work(memory, x)}  {x.action}")
        lines += [f"{'':>11}{x.location}  {x.location.text[:80]}".rstrip()] if x.location else []
    if budget is not None and all(x.peak_bytes > budget for x in advice):
        lines.append(f"None is within {units.size(budget)}. Use a smaller batch, or more devices.")
    return "\n".join(map(printable, lines))


def extra_work(memory: Memory, advice: Advice) -> str:
    return f"{advice.flops / memory.flops if memory.flops else 0:+.0%} FLOPs"

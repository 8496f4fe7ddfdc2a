"""What saving, loading and comparing a large recording cost, and how that grows."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from harness import Figure, gpt, seconds

import jaxinspect as ji


def _costs(layers: int, folder: Path) -> dict[str, float]:
    """Each step starts cold: saving builds the graphs, and comparing groups both sides."""
    params, tokens = jax.eval_shape(lambda: gpt.init(layers)), gpt.batch()
    deeper = params | {"blocks": params["blocks"] + params["blocks"][:1]}
    before, after = folder / "before.jir", folder / "after.jir"

    def trace(params: object) -> None:
        jax.jit(jax.grad(gpt.loss)).trace(params, tokens)

    def save(params: object, path: Path) -> float:
        with ji.record() as recording:
            trace(params)
        return seconds(lambda: recording.save(path))

    save(deeper, after)
    costs = {"trace": seconds(lambda: trace(params)), "save": save(params, before)}
    loaded = [ji.load(after)]
    costs["load"] = seconds(lambda: loaded.insert(0, ji.load(before)))
    costs["diff"] = seconds(lambda: str(ji.diff(*loaded)))
    return costs | {"size": before.stat().st_size}


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        _costs(2, Path(folder))
        rounds = [_costs(48, Path(folder)) for _ in range(3)]
        large = _costs(480, Path(folder))
    usual = {name: statistics.median(x[name] for x in rounds) for name in large}
    yield Figure("48-layer gradient, size of the file", usual["size"] / 1e6, 1, " MB")
    for name in ("save", "load", "diff"):
        yield Figure(f"48-layer gradient, {name} ÷ tracing", usual[name] / usual["trace"], 1)
    for name in ("size", "save", "load", "diff"):
        yield Figure(f"480 layers ÷ 48 layers, {name}", large[name] / usual[name], 15)

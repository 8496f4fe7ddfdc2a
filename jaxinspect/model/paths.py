"""Pytree paths as text, such as `model.blocks[4].attention` or `params['Dense_0']`."""

import re

Steps = tuple[str, ...]
_STEP = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]]*)\]|\.?[^.\[]+|.""", re.DOTALL)
_INDEX = re.compile(r"\[\d+\]")


def steps_of(path: str) -> Steps:
    """`model.blocks[4]` is `("model", ".blocks", "[4]")`."""
    return tuple(_STEP.findall(path))


def is_index(step: str) -> bool:
    return _INDEX.fullmatch(step) is not None


def is_within(path: str, container: str) -> bool:
    """Whether `path` is `container` or something that it holds."""
    return path == container or path.startswith((f"{container}.", f"{container}["))


def short_name(path: str) -> str:
    """The last name with the indices after it: `blocks[4]`, `attention`, `Dense_0`."""
    steps = steps_of(path)
    last = max((i for i, step in enumerate(steps) if not is_index(step)), default=0)
    return "".join(steps[last : last + 1]).strip(".[]'\"") + "".join(steps[last + 1 :])

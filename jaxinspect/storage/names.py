"""Tells the names of code, which a copy without source keeps, from any other text."""

import re
from collections.abc import Collection

_IDENTIFIER = r"(?:[^\W\d]\w*|<\w+>)"
_NAME = re.compile(
    rf"(?:(?:adjoint|tangent|linearized|for) (?:of )?)*\.?{_IDENTIFIER}(?:\.{_IDENTIFIER})*"
    r"|branch \d+|[-+*/%@&|^~<>=!]{1,2}|scatter-[a-z]+|[a-zA-Z.,]+->[a-zA-Z.]*|"
)
_KEY = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\]]*"""
_STEP = re.compile(rf"\[(?:{_KEY})\]|\.?[^.\[]+|.", re.DOTALL)
_SAFE_STEP = re.compile(rf"\.?{_IDENTIFIER}|\[(?:\d{{1,6}}|'{_IDENTIFIER}'|…|<flat index \d+>)\]")
_LABEL = re.compile(r"(?P<name>[^ :]*)(?::\d+| [#×][\d,]+)?")


class Names:
    """Keeps the names of code, and replaces any other text with a stand-in such as `<3>`.

    `values` are texts that pass for names, but are known to be data.
    """

    def __init__(self, values: Collection[str]) -> None:
        self._values = values
        self._stand_ins: dict[str, str] = {}

    def stand_in(self, text: str) -> str:
        return text and self._stand_ins.setdefault(text, f"<{len(self._stand_ins) + 1}>")

    def name(self, text: str) -> str:
        """Of a function, a class, a module, a scope or an operator."""
        return text if _NAME.fullmatch(text) and text not in self._values else self.stand_in(text)

    def label(self, text: str) -> str:
        """A name that may have a line number or a count after it."""
        found = _LABEL.fullmatch(text)
        return text if found and self.name(found["name"]) == found["name"] else self.stand_in(text)

    def path(self, text: str) -> str:
        """A pytree path. A key of a dict is kept only if it could be a variable's name."""
        return "".join(map(self._step, _STEP.findall(text)))

    def _step(self, step: str) -> str:
        return step if _SAFE_STEP.fullmatch(step) else f"[{self.stand_in(step)}]"

    def value(self, text: str) -> str:
        return text if text in ("True", "False", "None") else self.stand_in(text)

    def thread(self, text: str) -> str:
        return text if text == "MainThread" else self.stand_in(text)

"""The `History` that `Recording.history` gives. Only its layers need JAX."""

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .model import Finding, Log, Trace
from .model.history import Curves, Layer
from .model.progress import Progress
from .model.text import for_stdout, printable
from .render import units
from .render.progress import shown_progress
from .render.rows import Rows, curves_text, layers_text

if TYPE_CHECKING:
    from .live import Live


class History:
    """What one function gave at each of its calls, which are its steps, counted from 0.

        history = recording.history("train_step")
        plt.plot(history.results["result[1]"])
        print(history.layers())

    It prints as a table of its curves. `Recording.history` makes one.
    """

    def __init__(self, curves: Curves, log: Log, live: "Live | None") -> None:
        self._curves, self._log, self._live = curves, log, live

    @property
    def name(self) -> str:
        """That of the function."""
        return self._curves.trace.name

    def __len__(self) -> int:
        return self._curves.count

    @property
    def results(self) -> dict[str, Any]:
        """By pytree path, a NumPy array over the steps for each scalar result.

        If some steps lack a result, its array is a masked one.
        """
        found = {path: curve.copy() for path, curve in self._curves.results.items()}
        for path, gaps in self._curves.gaps.items():
            found[path] = np.ma.array(found[path], mask=np.isin(np.arange(len(self)), gaps))
        return found

    @property
    def findings(self) -> list[Finding]:
        """Those that are about one of its steps."""
        found = self._live.findings() if self._live else self._log.findings
        return [x for x in found if x.step is not None and x.trace and x.trace.name == self.name]

    def layers(self, steps: Iterable[int] | int | None = None) -> list[Layer]:
        """The size of each layer's activation, gradient and update, by a replay of these steps.

        By default they are spread over the run, and are closer before a finding. A loaded recording
        has only the steps that were computed before it was saved.
        """
        with shown_progress() as progress:
            return Rows(layers_of(self, steps, progress), layers_text)

    @for_stdout
    def __str__(self) -> str:
        return curves_text(self.name, len(self), self.results)

    def __repr__(self) -> str:
        counts = units.count(len(self), "step"), units.count(len(self._curves.results), "curve")
        return printable(f"<History of {self.name}: {', '.join(counts)}>")


def layers_of(
    history: History, steps: Iterable[int] | int | None, progress: Progress
) -> list[Layer]:
    """As `History.layers`, for a front with a progress bar of its own."""
    curves, live = history._curves, history._live
    chosen = None if steps is None else _checked(steps, history)
    if live:
        return live.layers(curves.trace, chosen, progress)
    known = {layer.step for layer in curves.layers}
    if not known or (chosen and not known.issuperset(chosen)):
        has = f"only steps {', '.join(map(str, sorted(known)))}" if known else "none"
        raise RuntimeError(
            f"A loaded recording cannot replay, and of the layers of `{history.name}` it has "
            f"{has}. Call layers() before save()."
        )
    return [layer for layer in curves.layers if chosen is None or layer.step in chosen]


def _checked(steps: Any, history: History) -> list[int]:
    given = list(steps) if isinstance(steps, Iterable) and not isinstance(steps, str) else [steps]
    for step in given:
        if isinstance(step, bool) or not isinstance(step, numbers.Integral):
            raise TypeError(f"steps holds {step!r:.80}. Pass the numbers of calls, from 0.")
        if not -len(history) <= int(step) < len(history):
            raise IndexError(
                f"steps holds {step:,}, but `{history.name}` ran "
                f"{units.count(len(history), 'time')}. Pass steps from 0 to {len(history) - 1:,}."
            )
    return sorted({int(step) % len(history) for step in given})


def history_of(log: Log, live: "Live | None", wanted: Trace | str) -> History:
    if live and isinstance(wanted, Trace) and (own := live.curves(least_calls=1, of=wanted)):
        return History(own[0], log, live)
    every = live.curves(least_calls=1) if live else log.section(Curves)
    found = [
        x
        for x in every
        if (x.is_of(wanted) if isinstance(wanted, Trace) else x.trace.name == wanted)
    ]
    if not found:
        names = ", ".join(dict.fromkeys(repr(curves.trace.name) for curves in every))
        remedy = (
            f"Choose among {names}." if names else "Record a loop that calls a jitted function."
        )
        kept = "" if live else "A file keeps those of functions that ran more than once. "
        raise ValueError(f"This recording has no calls of {wanted!r}. {kept}{remedy}")
    return History(max(found, key=lambda x: x.count), log, live)

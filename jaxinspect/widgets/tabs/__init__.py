"""The panel's tabs. Each module here has a `TAB`, and being here registers it."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

from ...model import Trace
from ...model.progress import Progress
from ...render.subject import Subject
from ..catalog import Catalog, Json

Handler = Callable[[Subject, Json, Progress], Json]


@dataclass(frozen=True)
class Report:
    """What the data of one panel or page is made from."""

    subject: Subject
    drawn: Sequence[Trace]
    """The traces whose graphs come with it. The first is shown."""
    is_live: bool
    """Whether it is a widget, which can ask the kernel for more."""
    catalog: Catalog = field(default_factory=Catalog)

    @property
    def can_replay(self) -> bool:
        return self.is_live and bool(self.subject.kernel or self.subject.debugger)


@dataclass(frozen=True)
class Tab:
    title: str
    """The view of a tab "Memory" is the function `memoryTab` in `static/memory-tab.js`."""
    position: int
    """Tabs are sorted by it."""
    data: Callable[[Report], Json]
    """What it adds to `store.report` in the browser. Other tabs may read that too."""
    is_shown: Callable[[Report, Json], bool]
    """It is given the result of `data`. A tab with nothing to show is left out."""
    requests: Mapping[str, Handler] = field(default_factory=dict)
    """What `store.ask(name, params)` runs, on the kernel's worker thread."""


def for_recordings(report: Report, _data: Json) -> bool:
    return not report.subject.is_program


@cache
def all_tabs() -> list[Tab]:
    modules = (import_module(f".{x.name}", __name__) for x in pkgutil.iter_modules(__path__))
    return sorted((module.TAB for module in modules), key=lambda tab: tab.position)


@cache
def request_handlers() -> dict[str, Handler]:
    return {name: handler for tab in all_tabs() for name, handler in tab.requests.items()}

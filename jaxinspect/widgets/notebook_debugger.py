"""The debugger that `Program.debug` returns."""

from ..execute.debugger import Debugger
from ..model import Log, Trace
from ..render import units
from ..render.subject import Subject


class NotebookDebugger(Debugger):
    """A `Debugger` that displays in a notebook as the panel, whose buttons then move it."""

    def _ipython_display_(self) -> None:
        from .panel import show

        run, graph = self._replay.run, self.graph
        arguments = {value.name: value.type for value in graph.inputs if value.name}
        trace = Trace(0, run.name, "debug", None, run.location, arguments, _graph=graph)
        summary = units.count(len(graph.nodes), "equation")
        show(Subject(Log([trace]), str(self), summary, trace, debugger=self))

"""The debugger that `Program.debug` returns."""

from ..execute.debugger import Debugger
from ..model import Log, Trace
from ..render import units
from ..render.subject import Subject
from .showing import ShownAsPanel


class NotebookDebugger(Debugger, ShownAsPanel):
    """A `Debugger` that displays in a notebook as the panel, whose buttons then move it."""

    def _subject(self) -> Subject:
        run, graph = self._replay.run, self.graph
        arguments = {value.name: value.type for value in graph.inputs if value.name}
        trace = Trace(0, run.name, "debug", None, run.location, arguments, _graph=graph)
        summary = units.count(len(graph.nodes), "equation")
        return Subject(Log([trace]), str(self), summary, trace, debugger=self)

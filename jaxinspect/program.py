"""`inspect()`, and the `Program` that it gives."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from .compat import jaxprs
from .model import Graph, Log, Trace
from .render import picture, units
from .transform.arguments import describe_static
from .transform.graph import build_graph
from .transform.sites import Sites
from .transform.staging import Staged, at_user, stage


class Program:
    """A function traced for certain argument types. In a notebook it displays as the panel."""

    def __init__(self, staged: Staged) -> None:
        self._staged = staged
        self._location = Sites().here()

    @property
    def name(self) -> str:
        return self._staged.name

    @cached_property
    def graph(self) -> Graph:
        """Every equation, nested ones too, with its types and your line."""
        staged = self._staged
        arguments = staged.signature.arguments
        equations = jaxprs.equations_of(staged.jaxpr, list(arguments))
        return build_graph(self.name, equations, arguments=arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it, on arguments of the types that it was traced for."""
        return self._staged.run(args, kwargs)

    def to_html(self) -> str:
        """The panel as one self-contained page."""
        from .widgets.page import page_html

        return page_html(self._log(), str(self), self._summary())

    def to_svg(self, *, inside: str | None = None) -> str:
        """The picture of its top level. `inside` names a box to open instead."""
        return picture.to_svg(self.graph, inside)

    def to_dot(self, *, inside: str | None = None) -> str:
        """The same picture as `to_svg`, as Graphviz source."""
        return picture.to_dot(self.graph, inside)

    def _log(self) -> Log:
        arguments = self._staged.signature.arguments
        trace = Trace(
            0, self.name, "inspect", None, self._location, arguments, seconds=self._staged.seconds
        )
        trace._graph = self.graph
        return Log([trace])

    def _summary(self) -> str:
        inputs = units.count(len(self.graph.inputs), "input")
        return f"{units.count(len(self.graph.nodes), 'equation')} · {inputs} · traced, not run"

    def __str__(self) -> str:
        return picture.outline(self.graph)

    def __repr__(self) -> str:
        return f"<Program {self.name}: {units.count(len(self.graph.nodes), 'equation')}>"

    def _ipython_display_(self) -> None:
        from .widgets.panel import show

        show(self._log(), str(self), self._summary())


def inspect(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Trace `fn` for these arguments, without running it.

        program = jaxinspect.inspect(loss, params, jax.ShapeDtypeStruct((32, 8), "float32"))
        print(program)

    A jitted function's static arguments stay static, and so do functions among the arguments.
    """
    if not callable(fn):
        raise TypeError(
            f"{at_user()}jaxinspect.inspect needs a function, but got {describe_static(fn)[:80]}, "
            f"of type {type(fn).__name__}. Pass the function and its arguments apart: "
            "inspect(f, x), not inspect(f(x))."
        )
    return Program(stage(fn, args, kwargs))

"""Finds the equation behind an accelerated subcall, where one line makes several."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..model import Callback, Node, Trace
from ..model.progress import Progress
from ..render.calls import device_of
from ..render.subject import RecordingKernel, Subject
from .sessions import run_at

if TYPE_CHECKING:
    from ..execute.runs import Run


def find_subcall(
    subject: Subject, callback: Callback, call: int | None, progress: Progress
) -> "tuple[Run, Node] | None":
    """The first equation with this binding's line, device and types, and the run that has it."""
    by_types: dict[tuple[object, ...], tuple[Run, Node]] = {}
    for run in _runs_around(subject, callback, call, progress):
        for node in run.graph.nodes:
            is_forward_call = node.op == "accelerate" and node.phase != "backward"
            if is_forward_call and (node.title, node.location, device_of(node)) == _site(callback):
                by_types.setdefault(tuple((x.shape, x.dtype) for x in node.inputs), (run, node))
    found = list(by_types.values())
    siblings = [
        x
        for x in subject.log.callbacks
        if _site(x) == _site(callback) and _outermost(x.trace) is _outermost(callback.trace)
    ]
    exact = [next((pair for pair in found if _takes(pair[1], x)), None) for x in siblings]
    # vmap changes the types, but not the order in which the line made its calls.
    is_in_order = not all(exact) and len(found) == len(siblings)
    return (found if is_in_order else exact)[siblings.index(callback)]


def _site(callback: Callback) -> tuple[object, ...]:
    return callback.name, callback.location, callback.device


def _takes(node: Node, callback: Callback) -> bool:
    """Whether a node's last operands have the types of a callback's arguments.

    Arrays that the function closes over come before its arguments.
    """
    operands = node.inputs[len(node.inputs) - len(callback.arguments) :]
    return [(x.shape, x.dtype) for x in operands] == [
        (x.shape, x.dtype) for x in callback.arguments
    ]


def _outermost(trace: Trace | None) -> Trace | None:
    while trace and trace.parent:
        trace = trace.parent
    return trace


def _runs_around(
    subject: Subject, callback: Callback, call: int | None, progress: Progress
) -> Iterator["Run"]:
    """The runs that may hold a subcall. One that plain Python made belongs to no trace."""
    if trace := _outermost(callback.trace):
        yield run_at(subject, trace, call, progress)
    elif isinstance(subject.kernel, RecordingKernel):
        yield from (run for run in subject.kernel.runs if run.trace is None)

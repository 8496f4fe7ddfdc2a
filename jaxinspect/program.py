"""`inspect()`, and the `Program` that it gives."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from .graph.arguments import describe_static
from .hooks.executables import is_opaque
from .hooks.replaying import inspecting
from .jaxpr.jaxprs import struct_of
from .model import Finding, Graph, Log, Residual, Trace
from .model.collectives import ShardingReport
from .model.memory import Memory
from .model.progress import Progress, silent
from .model.text import for_stdout, printable
from .pysource.sites import Sites, at_user
from .recorder.entries import frozen, is_deleted, nbytes, strong, weakened
from .recorder.log_writer import Limits
from .render import picture, units
from .render.collectives import Collectives
from .render.progress import shown_progress
from .render.rows import Rows, findings_text, residuals_text, saved_summary
from .render.subject import Subject
from .runtime.settings import RunContext
from .transforms.ahead_of_time import has_compiler_options, stage_ahead_of_time, stage_in
from .transforms.decompose import Opened, decompose
from .transforms.derivatives import Wrt, adjoint_of, linearization_of, tangent_of, target_of
from .transforms.programs import graph_of, residuals_of_gradient, unfold
from .transforms.staging import Staged, stage
from .widgets.showing import ShownAsPanel

if TYPE_CHECKING:  # These load on first use, since a page or an outline needs none of them.
    from .codegen.source import GeneratedModule
    from .comparison import Comparison
    from .compiled.programs import CompiledProgram
    from .execute.debugger import Debugger
    from .execute.recorded_programs import RecordedCall
    from .execute.runs import Run
    from .live import Live
    from .model.timings import Profile, Timing
    from .numerics.outcomes import Candidate

Stages = Mapping[str, Callable[[], "Program"]]


class Program(ShownAsPanel):
    """A function traced for certain argument types, to read, transform, replay and time.

        program = jaxinspect.inspect(loss, params, x)
        print(program.adjoint().residuals)

    Calling it runs it. It prints as an outline, and in a notebook it displays as the panel.
    `inspect` and `Recording.program` make one.
    """

    def __init__(
        self,
        staged: Staged,
        examples: Callable[[], Sequence[Any]],
        earlier: Stages | None = None,
        stage_name: str = "inspect",
    ) -> None:
        self._staged = staged
        self._examples = examples
        """Gives the traced leaves that it was made with: arrays, shapes, or None if gone."""
        self._log: Log | None = None
        self._trace: Trace | None = None
        """With `_log`, the recording that it came from, where its timings go."""
        self._call: RecordedCall | None = None
        """The recorded call, for a program that is just what ran."""
        self._given: Any = None
        """The `Lowered` or `Compiled` that it was made from."""
        self._compile: Callable[[], CompiledProgram] | None = None
        """For a recorded function, gives the compilation that the recording shares."""
        self._earlier = dict(earlier or {})
        self._stage_name = stage_name
        self._location = Sites().here()
        self.opened: Sequence[Opened] = ()
        """The calls that `decompose` opened to make this program."""
        self.notes: Sequence[str] = ()
        """What `decompose` has to say, such as that a dropped rule changes the gradient."""

    @property
    def name(self) -> str:
        """That of the function."""
        return self._staged.name

    @cached_property
    def graph(self) -> Graph:
        """Every equation, nested ones too, with its types and your line."""
        return unfold(graph_of(self._staged), self.opened)

    @cached_property
    def _compiled(self) -> "CompiledProgram":
        from .compiled.metadata import definition_of
        from .compiled.programs import CompiledProgram

        if self._compile:
            return self._compile()
        staged = self._staged.in_full or self._staged
        graph = partial(graph_of, staged) if self._staged.in_full else lambda: self.graph
        jaxpr = None if is_opaque(staged.jaxpr) else staged.jaxpr
        program = CompiledProgram(self.name, jaxpr, graph, staged.options, self._given)
        program.definition = definition_of(staged.signature.call.function)
        return program

    @property
    def _whole(self) -> Staged:
        """The staged function, for work that needs its equations."""
        if self._given is not None and is_opaque(self._staged.jaxpr):
            raise ValueError(
                f"{at_user()}JAX no longer has the jaxpr of `{self.name}`, so only what XLA made "
                "of it can be read. Keep the jitted function in a variable, or pass it with its "
                "arguments: jaxinspect.inspect(function, *args)."
            )
        return self._staged

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments that it was made with, or that its call got.

        args, kwargs = recording.program("train_step", step=1200).arguments
        """
        found = self._examples()
        if any(x is None or is_deleted(x) for x in found):
            self._run((), {}).frame()  # It says why.
        return self._staged.signature.users_arguments(found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it, on arguments of the types that it was traced for."""
        return self._whole.run(args, kwargs)

    def adjoint(self, wrt: Wrt = 0, with_result: bool = False) -> "Program":
        """The reverse-mode derivative with respect to the positional arguments `wrt`.

        It takes the same arguments and returns what `jax.grad` would, or `(result, gradient)` with
        `with_result`. Call it with `cotangent=...`, shaped like the result, in place of all ones.
        """
        target = target_of(self._whole, self.graph, wrt, "cotangent")
        linearized = cache(lambda: Program(linearization_of(self._staged, target), self._examples))
        earlier: Stages = {"primal": lambda: self, "linearized": linearized}
        return Program(
            adjoint_of(self._staged, target, with_result), self._examples, earlier, "transposed"
        )

    def tangent(self, wrt: Wrt = 0) -> "Program":
        """The forward-mode derivative with respect to the positional arguments `wrt`.

        It takes the same arguments and returns the result's derivative along `tangent=...`, which
        is shaped like those arguments, and is all ones by default.
        """
        target = target_of(self._whole, self.graph, wrt, "tangent")
        return Program(
            tangent_of(self._staged, target), self._examples, {"primal": lambda: self}, "tangent"
        )

    def decompose(
        self,
        only: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] = (),
        start: int | None = None,
        stop: int | None = None,
    ) -> "Program":
        """The same function with its composite calls, such as `softmax`, opened into primitives.

        `only` and `exclude` name calls, and `exclude` wins. `start` and `stop` bound the top-level
        equations. The result's `opened` and `notes` say what was done.
        """
        decomposed = decompose(self._whole, self.graph, only, exclude, start, stop)
        program = Program(decomposed.staged, self._examples, {"before": lambda: self}, "after")
        program.opened, program.notes = decomposed.opened, decomposed.notes
        return program

    def source(self) -> str:
        """A runnable Python module. Its `main` takes and returns what this program does."""
        return self._source.text

    @cached_property
    def _source(self) -> "GeneratedModule":
        from .codegen.source import python_source

        return python_source(self._whole, self.graph)

    @property
    def stages(self) -> dict[str, "Program"]:
        """The programs that led to this one, and this one: for an adjoint, three."""
        return {name: make() for name, make in self._earlier.items()} | {self._stage_name: self}

    @cached_property
    def residuals(self) -> list[Residual]:
        """What the forward pass saves for the backward pass. It prints summed by line.

        For a program with no backward pass: what its gradient in all its arguments would save.
        """
        has_backward = any(node.phase == "backward" for node in self.graph.nodes)
        found = (
            self.graph.residuals if has_backward else residuals_of_gradient(self._whole, self.graph)
        )
        return Rows(found, partial(residuals_text, is_sharded=self.graph._names_a_mesh))

    def memory(self) -> Memory:
        """The peak memory of one call on one device, and the lines that fill it.

            print(jaxinspect.inspect(train_step, state, batch).memory())

        It compiles, with the function's own donations and shardings, and runs nothing. So the
        arguments may be shapes, and far more than the machine has.
        """
        from .compiled.memory.advice import memory_of

        return memory_of(self._compiled)

    @property
    def _has_memory(self) -> bool:
        return "_compiled" in vars(self) and Memory in self._compiled.reports

    def collectives(self) -> Collectives:
        """What passes between devices in one call: a row for each collective, the largest first.

            for row in jaxinspect.inspect(train_step, state, batch).collectives():
                print(row.kind, row.axes, row.nbytes, row.count, row.location)

        It has those that XLA inserts and those that you wrote. Like `memory`, with which it shares
        one compilation, it runs nothing, so the arguments may be shapes with shardings.
        """
        from .compiled.collectives import sharding_report

        return Collectives(sharding_report(self._compiled))

    @property
    def _has_collectives(self) -> bool:
        return "_compiled" in vars(self) and ShardingReport in self._compiled.reports

    def diagnose(self, /, *args: Any, **kwargs: Any) -> list[Finding]:
        """The findings that a replay gives, on these arguments or those that it was made with."""
        from .live import diagnose_run

        with shown_progress() as progress:
            log = diagnose_run(self._run(args, kwargs), progress, self._compiled)
        return Rows(log.findings, partial(findings_text, unchecked=log.unchecked))

    def compare(self, against: Any) -> "Comparison":
        """Run it beside another side, and find the first operation at which they part.

            print(jaxinspect.inspect(loss, params, x).compare("float64"))

        `against` is "float64", "eager", "one-device", "unbatched", a device, a function, a
        `Program`, or a dict of reference arrays. The result is false if the sides agree.
        """
        from .comparison import Comparison
        from .numerics.comparing import candidate_of, compare

        with shown_progress() as progress, inspecting():
            candidate = candidate_of(self._run((), {}), self._staged)
            other = self._candidate_for(against) if callable(against) else against
            outcome = compare(candidate, self._staged, other, progress)
        return Comparison(outcome, self._subject, self._log)

    def _candidate_for(self, other: Callable[..., Any]) -> "Candidate":
        """Another function on these arguments. A `Program` that has arrays keeps its own."""
        from .numerics.comparing import candidate_of, with_static_like

        args, kwargs = self.arguments
        if not isinstance(other, Program):
            try:
                other = inspect(with_static_like(other, self._staged), *args, **kwargs)
            except Exception as error:
                error.add_note(
                    f"{at_user()}compare traces the other function on the arguments of "
                    f"`{self.name}`. If it takes others, pass inspect(function, *args). If it is "
                    "not JAX, pass what it gives as {name: array}."
                )
                raise
        elif not any(isinstance(x, jax.ShapeDtypeStruct) for x in other._examples()):
            args, kwargs = (), {}
        return candidate_of(other._run(args, kwargs), other._staged)

    def debug(self, /, *args: Any, **kwargs: Any) -> "Debugger":
        """Step through it, on these arguments or on those that it was made with.

            run = program.debug()
            run.break_at("nan")
            print(run.resume())

        Your Python does not run again, and no side effect is repeated.
        """
        from .widgets.notebook_debugger import NotebookDebugger

        return NotebookDebugger(self._run(args, kwargs))

    def profile(self, /, *args: Any, device: Any = None, **kwargs: Any) -> "Profile":
        """XLA's measured time for the compiled program, by node, line and phase.

        It runs on these arguments, or on those that it was made with. `device` is a `jax.Device`,
        or a name such as "gpu" or "cpu:1". By default it runs where the arguments are.
        """
        from .compiled.profiles import profile

        return profile(self._run(args, kwargs), device)

    def time(self, /, *args: Any, devices: Any = None, **kwargs: Any) -> list["Timing"]:
        """Tracing, compiling, transfers and running, timed apart: a `Timing` for each device.

            print(program.time(devices=["cpu", "gpu"]))

        The arguments and each device are as for `profile`. Devices are compared with the first.
        """
        from .compiled.stopwatch import time_run

        return time_run(self._run(args, kwargs), devices)

    def export(self, folder: str | PathLike[str]) -> Path:
        """Write a script and its arrays, which repeat the call anywhere with only JAX and NumPy.

            script = recording.program("train_step").export("bad_step")

        Only you can read the files, and none is overwritten. It returns the path of the script.
        """
        from .codegen.export import export

        return export(self._run((), {}), folder)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Run":
        from .execute.runs import Run

        staged = self._whole
        kwargs = dict(kwargs)
        seeds = staged.seed.flatten(kwargs.pop(staged.seed.name, None)) if staged.seed else []
        if args or kwargs:
            arrays = staged.signature.flatten(args, kwargs)
        else:
            arrays = list(self._examples())
        run = Run(self.name, staged.jaxpr, arrays + seeds, location=self._location)
        now, options = RunContext.current(), staged.options
        run.context = replace(now, x64=now.x64 or options.x64, mesh=options.mesh)
        run.known_graph, run.log, run.trace = self.graph, self._log, self._trace
        if self._call:
            run.answers = self._call.answers
        if self._call and not (args or kwargs):
            ran = self._call.run()
            run.outputs, run.number, run.context = ran.outputs, ran.number, ran.context
        return run

    def to_html(self, *, source: bool = True) -> str:
        """The panel as one self-contained page.

        `source=False` leaves out source text, local paths and the Python tab.
        """
        from .widgets.page import page_html

        return page_html(self._subject() if source else self._subject_without_source())

    def to_svg(self, *, inside: str | None = None) -> str:
        """The picture of its top level. `inside` names a box to open instead."""
        return picture.to_svg(self.graph, inside)

    def to_dot(self, *, inside: str | None = None) -> str:
        """The same picture as `to_svg`, as Graphviz source."""
        return picture.to_dot(self.graph, inside)

    def _subject(self) -> Subject:
        """Each stage is shown as a trace. Only this one is worked out before it is chosen."""
        makers = [*self._earlier.items(), (self._stage_name, lambda: self)]
        arguments = self._staged.signature.arguments
        traces = [
            Trace(number, self.name, name, None, self._location, arguments)
            for number, (name, _) in enumerate(makers)
        ]
        for trace, (_, make) in zip(traces, makers, strict=True):
            trace._graph = partial(lambda make: make().graph, make)
        log = Log(traces, sections=self._sections(traces[-1]))
        return Subject(
            log,
            str(self),
            self._summary(),
            traces[-1],
            lambda number: makers[number][1]()._source,
            _StageKernel(log, [make for _, make in makers]),
            has_stages=True,
        )

    def _sections(self, trace: Trace) -> dict[type, list[Any]]:
        """The reports that have been asked for, as those of a stage."""
        reports = self._compiled.reports if "_compiled" in vars(self) else {}
        return {
            kind: [replace(x, trace=trace)]
            for kind, x in reports.items()
            if kind in (Memory, ShardingReport)
        }

    def _subject_without_source(self) -> Subject:
        from .storage.redaction import redacted

        log = redacted(self._subject().log)
        main = log.traces[-1]
        assert main.graph
        summary = units.count(len(main.graph.nodes), "equation")
        return Subject(log, picture.outline(main.graph), summary, main, has_stages=True)

    def _remarks(self) -> list[str]:
        if "before" not in self._earlier:
            return []
        counts = Counter(call.name for call in self.opened)
        names = ", ".join(
            name + (f" ×{count}" if count > 1 else "") for name, count in counts.items()
        )
        return [f"Opened {names or 'nothing'}.", *self.notes]

    def _summary(self) -> str:
        graph = self.graph
        parts = [units.count(len(graph.nodes), "equation"), units.count(len(graph.inputs), "input")]
        return " · ".join(
            [
                *parts,
                saved_summary(graph.residuals) if graph.residuals else "traced, not run",
                *self._remarks(),
            ]
        )

    @for_stdout
    def __str__(self) -> str:
        return "\n".join([*map(printable, self._remarks()), picture.outline(self.graph)])

    def __repr__(self) -> str:
        return f"<Program {printable(self.name)}: {units.count(len(self.graph.nodes), 'equation')}>"


@dataclass(frozen=True)
class _StageKernel:
    """Serves the panel of a program, whose traces are its stages."""

    log: Log
    makers: list[Callable[[], Program]]

    def run_of(self, trace: Trace, step: int | None = None, progress: Progress = silent) -> "Run":
        run = self.makers[trace.id]()._run((), {})
        run.trace = trace
        return run

    def diagnose(self, progress: Progress) -> list[Finding]:
        from .live import diagnose_run

        last = self.log.traces[-1]
        diagnosed = diagnose_run(self.run_of(last), progress, self.compiled_of(last))
        self.log.unchecked = diagnosed.unchecked
        return diagnosed.findings

    def compiled_of(self, trace: Trace, step: int | None = None) -> "CompiledProgram":
        return self.makers[trace.id]()._compiled


def inspect(fn: Callable[..., Any] | jax.stages.Lowered, /, *args: Any, **kwargs: Any) -> Program:
    """Trace `fn` for these arguments, without running it.

        program = jaxinspect.inspect(loss, params, jax.ShapeDtypeStruct((32, 8), "float32"))
        print(program)

    A jitted function's static arguments stay static, and so do functions among the arguments,
    a layer's settings, and whatever `eqx.filter_jit` would not trace.
    `fn` may also be what `lower()` or `compile()` returned, with no arguments.
    """
    if has_compiler_options(fn):  # JAX refuses to trace such a jit from inside another.
        fn = fn.lower(*args, **kwargs)
    if (given := stage_in(fn)) is not None:
        staged, shapes = stage_ahead_of_time(given)
        examples = _examples(staged, args, kwargs) if args or kwargs else lambda: shapes
        program = Program(staged, examples)
        program._given = given
        return program
    if not callable(fn):
        raise TypeError(
            f"{at_user()}jaxinspect.inspect needs a function, but got {describe_static(fn)[:80]}, "
            f"of type {type(fn).__name__}. Pass the function and its arguments apart: "
            "inspect(f, x), not inspect(f(x))."
        )
    staged = stage(fn, args, kwargs)
    return Program(staged, _examples(staged, args, kwargs))


def _examples(
    staged: Staged, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Sequence[Any]]:
    leaves = [x for x in jax.tree.leaves((args, kwargs)) if not callable(x)]
    if len(leaves) != len(staged.jaxpr.in_avals):  # Some are static.
        leaves = staged.signature.flatten(args, kwargs)
    pairs = zip(leaves, staged.jaxpr.in_avals, strict=True)
    arrays = [struct_of(aval) if isinstance(x, jax.core.Tracer) else x for x, aval in pairs]
    is_too_large = sum(map(nbytes, arrays)) > Limits.kept_bytes
    held = weakened(arrays) if is_too_large else [*map(frozen, arrays)]
    return lambda: [*map(strong, held)]


def recorded_program(log: Log, live: "Live | None", name: Trace | str, step: int | None) -> Program:
    from .execute.recorded_programs import RecordedCall, shapes_of, stage_recorded

    runs = live.runs if live else None
    stage_call = live.compiled.stage if live else partial(stage_recorded, log, None)
    staged, entry, trace = stage_call(name, step)
    call = RecordedCall(runs, entry, staged) if runs and entry else None
    program = Program(staged, call.inputs if call else partial(shapes_of, staged))
    if runs and entry and entry.is_call:
        program.graph, program._call = runs.run_of(entry).graph, call
    if live and (program._call or trace in live.compiled.requests.by_trace):
        program._log, program._trace = log, trace
        program._compile = partial(live.compiled.get, trace, staged.jaxpr, staged.options)
    return program

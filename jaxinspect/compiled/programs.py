"""A whole program as XLA compiles it for its user: with its shardings and its donations.

The reports on memory and on collectives read one of these, so they share one compilation. It needs
only shapes, and runs nothing.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.ref import AbstractRef

from .._jax import shims
from ..jaxpr import jaxprs
from ..jaxpr.interpreter import WithAux, interpret
from ..jaxpr.jaxprs import Jaxpr
from ..jaxpr.jit_options import JitOptions, sole_jit
from ..model import Graph, Location, Log, Trace
from ..model.graph import Phase
from ..runtime.devices import default_device, label_of, struct_on
from .annotation import with_node_ids
from .dumps import Dump, compile_with_dump
from .hlo import Instruction, Module
from .meshes import on_real_devices, pmap_as_shard_map, spans_devices
from .metadata import SourceLines, phase_in
from .modules import module_of
from .overlap import side_by_side
from .profiler import timing_options
from .rewritten import restore_nodes


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's program an instruction comes from."""

    location: Location | None = None
    phase: Phase = "forward"
    node: int | None = None
    module: str = ""


class CompiledProgram:
    """It compiles when first asked for something that needs the executable.

    Args:
        jaxpr: None for an executable whose jaxpr is gone. Its instructions then have lines and
            phases, from XLA's own metadata, and no nodes.
        given: The `Lowered` or `Compiled` that the user passed, if they passed one.
    """

    def __init__(
        self,
        name: str,
        jaxpr: Jaxpr | None,
        graph: Callable[[], Graph],
        options: JitOptions,
        given: Any = None,
        trace: Trace | None = None,
    ) -> None:
        self.name, self.jaxpr, self.options, self.trace = name, jaxpr, options, trace
        self._graph, self._given = graph, given
        self.on_compiled: Callable[[CompiledProgram], None] = lambda _: None
        self.definition: Location | None = None
        """The first line of the Python function, where the jaxpr does not say."""
        self.log: Log | None = None
        """The recording that keeps its reports."""
        self.dump = Dump()
        """Filled in when it compiles."""
        self.reports: dict[type, Any] = {}
        """What has been read from it, by class, so that each report is made once."""

    @cached_property
    def graph(self) -> Graph:
        return self._graph()

    @cached_property
    def compiled(self) -> Any:
        """A `jax.stages.Compiled`, which must not be called."""
        given = self._given
        if self.jaxpr is None and isinstance(given, jax.stages.Compiled):
            return given
        if self.jaxpr is None:
            with self.context():
                own, self.dump = compile_with_dump(
                    lambda extra: given.compile(extra or None),
                    buffers=_hides_buffers(self.options),
                )
            return own
        marked = with_node_ids(self.jaxpr, itertools.count())
        self.options = options = on_real_devices(self.name, self.jaxpr, self.options)

        def compile_with(extra: dict[str, Any]) -> Any:
            lowered = self._lower_jaxpr(marked, _with_compiler_options(options, extra))
            with self.context():
                return side_by_side(lowered.compile, lambda: self.graph)[0]

        own, self.dump = compile_with_dump(
            compile_with,
            shardings=spans_devices(self.jaxpr, options),
            buffers=_hides_buffers(options),
        )
        self.on_compiled(self)
        # `compile()` may have been given options, which an executable does not tell.
        if isinstance(given, jax.stages.Compiled) and xla_totals(given) != xla_totals(own):
            self.dump = self.dump._replace(assigned=b"")
            return given
        return own

    def _lower_jaxpr(self, jaxpr: Jaxpr, options: JitOptions) -> Any:
        with suppress(Exception):
            return self._lower(evaluator_of(jaxpr, jaxprs.inline), options)
        # Inlined equations have no tracebacks. This way, JAX's error names the user's line.
        return self._lower(evaluator_of(jaxpr), options)

    def compile(
        self, function: Callable[..., Sequence[Any]], options: JitOptions
    ) -> tuple[Any, Dump]:
        """Compile a function with the flat inputs and outputs of this program."""

        def compile_with(extra: dict[str, Any]) -> Any:
            with self.context():
                return self._lower(function, _with_compiler_options(options, extra)).compile()

        return compile_with_dump(compile_with, buffers=_hides_buffers(options))

    def _lower(self, function: Callable[..., Sequence[Any]], options: JitOptions) -> Any:
        assert self.jaxpr is not None
        inner = jaxprs.open_jaxpr(self.jaxpr)
        types = [_struct(x.aval, options.in_shardings.get(n)) for n, x in enumerate(inner.invars)]

        def jaxinspect_compiled(*inputs: Any) -> list[Any]:
            return [*function(*inputs)]

        # A type carries no memory layout, and that of a reference carries no sharding.
        special = {
            n: _with_layout(x, options.in_layouts.get(n))
            for n, x in options.in_shardings.items()
            if n in options.in_layouts or isinstance(types[n], AbstractRef)
        }
        placed: Any = {"in_shardings": [*map(special.get, range(len(types)))]} if special else {}
        results = [
            _with_layout(options.out_shardings.get(n), options.out_layouts.get(n))
            for n in range(len(inner.outvars))
        ]
        with self.context():
            jitted = jax.jit(
                jaxinspect_compiled,
                out_shardings=results if any(results) else None,
                donate_argnums=sorted(options.donated),
                keep_unused=options.keep_unused,
                compiler_options=(_quick_options(options) | dict(options.compiler_options)) or None,
                **placed,
            )
            with _quiet_about_donations():
                return jitted.lower(*types)

    def context(self) -> AbstractContextManager[None]:
        """The mesh and the options under which it is traced and compiled."""
        meshes = (getattr(x, "mesh", None) for x in self.options.in_shardings.values())
        explicit = (x for x in meshes if isinstance(x, jax.sharding.Mesh) and x.explicit_axes)
        return timing_options(self.options.x64, self.options.mesh or next(explicit, None))

    @property
    def has_nodes(self) -> bool:
        """Whether its instructions name the nodes of `graph`."""
        return self.jaxpr is not None and self.compiled is not self._given

    @cached_property
    def hlo(self) -> Module:
        """The optimised, scheduled HLO. Instructions that lost their node have it back."""
        module = module_of(self.compiled)
        if self.has_nodes:
            restore_nodes(module, self.graph)
        return module

    @cached_property
    def devices(self) -> list[Any]:
        return list(self.compiled.runtime_executable().local_devices())

    @property
    def label(self) -> str:
        """Such as `cpu:0`, or `8 × cpu`."""
        first, count = self.devices[0], len(self.devices)
        return label_of(first) if count == 1 else f"{count} × {first.platform}"

    @cached_property
    def input_names(self) -> list[str]:
        """The pytree path of each input."""
        return [x.name or f"args[{n}]" for n, x in enumerate(self.graph.inputs)]

    @cached_property
    def output_names(self) -> list[str]:
        body = self.graph.body
        names = dict(zip(body.outputs, body.output_names, strict=False))
        if self.jaxpr is not None and sole_jit(self.jaxpr) and body.nodes:
            call = body.nodes[0]
            names |= dict(zip(call.outputs, call.bodies[0].output_names, strict=False))
        return [names.get(x) or f"result[{n}]" for n, x in enumerate(body.outputs)]

    @cached_property
    def notes(self) -> list[str]:
        """What each report should say of the program as a whole."""
        nodes = self.graph.nodes if self.has_nodes else []
        backward = {x.id for x in nodes if x.phase == "backward"}
        has_work = any(nodes[x].op in ("dot_general", "conv_general_dilated") for x in backward)
        kept = (node for x in self.hlo.instructions.values() for node in x.nodes)
        if not has_work or not backward.isdisjoint(kept):
            return []
        return ["XLA left out the backward pass, since no result needs it."]

    def input_of(self, parameter: int) -> int | None:
        """Which input a parameter of the HLO is. None for a token, or for what it captures."""
        return self._inputs_by_parameter.get(parameter)

    @cached_property
    def _inputs_by_parameter(self) -> dict[int, int]:
        shardings = shims.input_shardings_of(self.compiled)
        used = [n for n, x in enumerate(shardings) if x is not None]
        count = sum(x.opcode == "parameter" for x in self.hlo.entry.instructions)
        return dict(enumerate(used, count - shims.captured_references(self.compiled) - len(used)))

    def origin_of(self, instruction: Instruction) -> Origin:
        """That of the instruction itself or, for a fusion, of the last member that has one."""
        for member in self._with_members(instruction):
            if self.has_nodes:
                if nodes := [x for x in member.nodes if x < len(self.graph.nodes)]:
                    node = self.graph.nodes[nodes[0]]
                    return Origin(node.location, node.phase, node.id, node.module)
            elif location := self._source_lines.of(member):
                return Origin(location, phase_in(member))
        return Origin()

    def _with_members(self, instruction: Instruction) -> Iterator[Instruction]:
        is_fused = instruction.opcode in ("fusion", "async-start")
        for member in reversed(self.hlo.inside(instruction)) if is_fused else ():
            yield from self._with_members(member)
        yield instruction

    @cached_property
    def _source_lines(self) -> SourceLines:
        return SourceLines(self.hlo)


def xla_totals(compiled: Any) -> int | None:
    """XLA's own sum of arguments, results and temporaries on one device, if it gives one."""
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return int(held + stats.temp_size_in_bytes)


def evaluator_of(
    jaxpr: Jaxpr, evaluate: Callable[[Jaxpr, Sequence[Any]], list[Any]] = jaxprs.evaluate
) -> Callable[..., list[Any]]:
    """A function that evaluates a jaxpr. One that only calls a jit becomes that jit's body."""
    sole = sole_jit(jaxpr)
    if mapped := pmap_as_shard_map(jaxpr):
        return mapped

    def unwrapped(_position: int, eqn: jaxprs.Equation, operands: list[Any]) -> WithAux:
        return evaluate(eqn.params["jaxpr"], operands), {}

    if sole is None:
        return lambda *inputs: evaluate(jaxpr, inputs)
    return lambda *inputs: interpret(jaxpr, inputs, unwrapped)[0]


def _is_for_cpu(options: JitOptions) -> bool:
    placed = (*options.in_shardings.values(), *options.out_shardings.values())
    devices = [x for sharding in placed[:1] for x in sharding.device_set] or [default_device()]
    return bool(devices[0].platform == "cpu")


def _hides_buffers(options: JitOptions) -> bool:
    """Only the executable of a CPU tells its buffer assignment."""
    return not _is_for_cpu(options)


def _quick_options(options: JitOptions) -> dict[str, Any]:
    """On a CPU most of a compile is LLVM's, which comes after buffers are assigned."""
    return {"xla_backend_optimization_level": 0} if _is_for_cpu(options) else {}


def _with_compiler_options(options: JitOptions, extra: dict[str, Any]) -> JitOptions:
    return replace(options, compiler_options=(*options.compiler_options, *extra.items()))


def _with_layout(sharding: Any, layout: Any) -> Any:
    return sharding if layout is None else Format(layout, sharding)


def _struct(aval: Any, sharding: Any) -> Any:
    if isinstance(aval, AbstractRef):
        return aval
    return jaxprs.struct_of(aval) if sharding is None else struct_on(aval, sharding)


@contextmanager
def _quiet_about_donations() -> Iterator[None]:
    """The user's own compile warns of a donation that cannot be used. Ours would repeat that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield

"""What `jax.checkpoint` would have made of a gradient, worked out from the gradient's own jaxpr.

A recorded step is already differentiated, and its Python cannot be run again. But a checkpoint
changes little: the backward pass of a region takes the region's inputs through a barrier, and
computes from them what it used to read from the forward pass. JAX then drops the dead residuals.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax

from .._jax.jaxprs import manual_axes, varying_axes
from ..jaxpr.bodies import LoopLayout, bodies_of
from ..jaxpr.interpreter import WithAux, bind, interpret, rebuild_control_flow
from ..jaxpr.jaxprs import Equation, Jaxpr, evaluate
from ..jaxpr.jit_options import options_of_jit, sole_jit
from ..model import Body, Graph, Node, Value
from ..model.primitives import PLAIN_CALLS
from .regions import Recomputation


class _Kept(NamedTuple):
    """An input of a region, on its way to the backward pass."""

    array: Any
    is_stacked: tuple[bool, ...] = ()
    """For each loop that it has left, the outermost first, whether it has an axis of steps."""
    placements: tuple[tuple[Any, bool], ...] = ()
    """For each `shard_map` that it has left, its spec, and whether it got an axis of devices."""


_Saved = dict[Hashable, _Kept]


@dataclass
class _Frame:
    """One evaluation of a body."""

    body: Body
    saved: _Saved
    values: dict[Value, Any]
    replaced: dict[int, dict[Value, Any]] = field(default_factory=dict)
    """By node id, what it reads in place of its own operands."""


def with_checkpoints(
    jaxpr: Jaxpr, graph: Graph, plans: Iterable[Recomputation], *inputs: Any
) -> list[Any]:
    """Evaluate a jaxpr under a trace, with some regions computed again in the backward pass."""
    return _Checkpointer(plans, sole_jit(jaxpr)).run(jaxpr, graph.body, inputs, {})


class _Checkpointer:
    def __init__(self, plans: Iterable[Recomputation], outermost: Equation | None) -> None:
        self._outermost = outermost
        self._starting: dict[int, list[Recomputation]] = defaultdict(list)
        self._chunked: dict[int, Recomputation] = {}
        self._repeated: set[int] = set()
        self._opened: set[int] = set()
        self._leaving: dict[int, dict[Hashable, None]] = defaultdict(dict)
        self._entering: dict[int, dict[Hashable, None]] = defaultdict(dict)
        self._equations: dict[int, Equation] = {}
        for plan in plans:
            if plan.chunk:
                self._chunked |= {plan.forward[0].id: plan, plan.backward[0].id: plan}
            else:
                self._starting[plan.backward[0].id].append(plan)
            self._repeated.update(x.id for x in plan.forward)
            self._opened.update(x.id for x in (*plan.around, *plan.leaves, *plan.enters))
            for holders, keys in ((plan.leaves, self._leaving), (plan.enters, self._entering)):
                for holder in holders:
                    keys[holder.id] |= dict.fromkeys(_keys_of(plan))

    def run(self, jaxpr: Jaxpr, body: Body, inputs: Sequence[Any], saved: _Saved) -> list[Any]:
        frame = _Frame(body, saved, dict(zip(body.inputs, inputs, strict=True)))
        return interpret(jaxpr, inputs, partial(self._rule, frame))[0]

    def _rule(self, frame: _Frame, position: int, eqn: Equation, operands: list[Any]) -> WithAux:
        node = frame.body.nodes[position]
        if node.id in self._repeated:
            self._equations[node.id] = eqn
            frame.saved |= {x: _Kept(array) for x, array in zip(node.inputs, operands, strict=True)}
        for plan in self._starting.get(node.id, ()):
            replaced = self._recompute(plan, frame)
            frame.replaced |= dict.fromkeys((x.id for x in plan.backward), replaced)
        if replaced := frame.replaced.get(node.id, {}):
            operands = [replaced.get(x, y) for x, y in zip(node.inputs, operands, strict=True)]
        with eqn.ctx.manager:
            if chunked := self._chunked.get(node.id):
                loop = self._first_pass if node is chunked.forward[0] else self._second_pass
                results = loop(chunked, eqn, operands, frame.saved)
            elif node.id in self._opened:
                results = self._enter(node, eqn, operands, frame.saved)
            else:
                results = bind(eqn.primitive, operands, eqn.params)
        frame.values.update(zip(node.outputs, results, strict=True))
        return results, {}

    def _recompute(self, plan: Recomputation, frame: _Frame) -> dict[Value, Any]:
        """What the backward pass of a region reads: its cotangents, and its residuals anew."""
        read = (x for node in plan.backward for x in node.inputs if x not in plan.residuals)
        others = {x: frame.values[x] for x in read if x in frame.values}
        values, others = _behind_barrier({x: frame.saved[x].array for x in plan.inputs}, others)
        for node in plan.forward:
            eqn = self._equations[node.id]
            with eqn.ctx.manager:
                results = bind(eqn.primitive, [values[x] for x in node.inputs], eqn.params)
            values.update(zip(node.outputs, results, strict=True))
        return {**others, **{x: values[source] for x, source in plan.residuals.items()}}

    def _enter(self, node: Node, eqn: Equation, operands: list[Any], saved: _Saved) -> list[Any]:
        def run(index: int, jaxpr: Jaxpr, inputs: Sequence[Any]) -> WithAux:
            return self.run(jaxpr, node.bodies[index], inputs, {}), {}

        jaxpr, params = bodies_of(eqn)[0][1], eqn.params
        if node.op == "scan":
            return self._scan(node, eqn, operands, saved)
        if node.op in PLAIN_CALLS:
            own = options_of_jit({} if eqn is self._outermost else params, ())
            results = self.run(jaxpr, node.bodies[0], _placed(operands, own.in_shardings), saved)
            return _placed(results, own.out_shardings)
        if node.op == "shard_map":
            return self._shard_map(node, eqn, operands, saved)
        return rebuild_control_flow(eqn, run, operands)[0]

    def _shard_map(
        self, node: Node, eqn: Equation, operands: list[Any], saved: _Saved
    ) -> list[Any]:
        """One that passes the inputs of regions out of its body, or into it."""
        params, axes = eqn.params, manual_axes(eqn)
        entering = {key: saved[key] for key in self._entering[node.id]}
        leaving: _Saved = {}

        def placement(array: Any) -> tuple[Any, bool]:
            varying = varying_axes(jax.typeof(array)) & axes if params["check_vma"] else axes
            return jax.P(tuple(x for x in params["mesh"].axis_names if x in varying) or None), True

        def each(inputs: Sequence[Any], arrays: list[Any]) -> Any:
            inner = {
                key: _Kept(array[0] if placements[0][1] else array, is_stacked, placements[1:])
                for (key, (_, is_stacked, placements)), array in zip(
                    entering.items(), arrays, strict=True
                )
            }
            results = self.run(params["jaxpr"], node.bodies[0], inputs, inner)
            positions, made = {id(x): n for n, x in enumerate(inputs)}, []
            for key in self._leaving[node.id]:
                array, is_stacked, placements = inner[key]
                if (n := positions.get(id(array))) is None:
                    outside, first = None, placement(array)
                    made.append(jax.lax.expand_dims(array, [0]))
                else:
                    outside, first = operands[n], (params["in_specs"][n], False)
                leaving[key] = _Kept(outside, is_stacked, (first, *placements))
            return tuple(results), made

        def mapped(function: Any, out_specs: Any) -> Any:
            in_specs = tuple(params["in_specs"]), [x.placements[0][0] for x in entering.values()]
            options = {name: params[name] for name in ("mesh", "check_vma")}
            return jax.shard_map(
                function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, **options
            )

        given = tuple(operands), [x.array for x in entering.values()]
        out_specs = tuple(params["out_specs"])
        if self._leaving[node.id]:  # Only a trace tells along which axes those arrays vary.
            jax.eval_shape(lambda: mapped(lambda *xs: each(*xs)[0], out_specs)(*given))
        specs = {key: x.placements[0][0] for key, x in leaving.items() if x.array is None}
        results, made = mapped(each, (out_specs, [*specs.values()]))(*given)
        saved |= leaving
        saved |= {key: leaving[key]._replace(array=x) for key, x in zip(specs, made, strict=True)}
        return [*results]

    def _scan(self, node: Node, eqn: Equation, operands: list[Any], saved: _Saved) -> list[Any]:
        """A loop that passes the inputs of regions out of its steps, or into them."""
        layout = LoopLayout.of(eqn)
        _, consts, init, xs = layout.split(operands)
        entering = {key: saved[key] for key in self._entering[node.id]}
        leaving: _Saved = {}

        def step(carry: list[Any], given: Any) -> Any:
            x, slices = given
            inner = {
                key: _Kept(
                    array if kept.is_stacked[0] else kept.array,
                    kept.is_stacked[1:],
                    kept.placements,
                )
                for (key, kept), array in zip(entering.items(), slices, strict=True)
            }
            results = self.run(layout.body, node.bodies[0], [*consts, *carry, *x], inner)
            scanned = {id(one): whole for one, whole in zip(x, xs, strict=True)}
            stacked = []
            for key in self._leaving[node.id]:
                array, is_stacked, placements = inner[key]
                is_fixed = any(array is y for y in consts) or not isinstance(array, jax.core.Tracer)
                outside = array if is_fixed else scanned.get(id(array))
                leaving[key] = _Kept(outside, (not is_fixed, *is_stacked), placements)
                stacked.append(array if outside is None else None)
            return results[: len(init)], (results[len(init) :], stacked)

        slices = [x.array if x.is_stacked[0] else None for x in entering.values()]
        carry, (ys, stacked) = _scan_like(eqn, step, init, (xs, slices), eqn.params["length"])
        for (key, kept), array in zip(leaving.items(), stacked, strict=True):
            saved[key] = kept if array is None else kept._replace(array=array)
        return [*carry, *ys]

    def _first_pass(
        self, plan: Recomputation, eqn: Equation, operands: list[Any], saved: _Saved
    ) -> list[Any]:
        """The forward loop, as a loop over chunks that keeps the carry before each."""
        _, consts, init, xs = LoopLayout.of(eqn).split(operands)

        def chunk(carry: list[Any], x: list[Any]) -> Any:
            last, ys = _steps(eqn, plan.chunk, consts, carry, x)
            return last, (ys, carry)

        carry, (ys, starts) = _over_chunks(eqn, plan.chunk, chunk, init, _split(xs, plan.chunk))
        saved |= {(plan, n): _Kept(x) for n, x in enumerate([*consts, *starts, *xs])}
        return [*carry, *(jax.lax.collapse(y, 0, 2) for y in ys)]

    def _second_pass(
        self, plan: Recomputation, eqn: Equation, operands: list[Any], saved: _Saved
    ) -> list[Any]:
        """The backward loop, which runs each chunk forward again before it runs it backward."""
        [forward], [backward], size = plan.forward, plan.backward, plan.chunk
        first, layout = self._equations[forward.id], LoopLayout.of(eqn)
        kept = [saved[key].array for key in _keys_of(plan)]
        its_consts, starts, its_xs = LoopLayout.of(first).split(kept)[1:]
        _, consts, init, xs = layout.split(operands)
        sources = [plan.residuals.get(x) for x in layout.split(backward.inputs)[3]]
        own = [None if source else x for source, x in zip(sources, xs, strict=True)]

        def chunk(carry: list[Any], given: Any) -> Any:
            fixed, carry, (start, its_x, x) = _behind_barrier((its_consts, consts), carry, given)
            last, ys = _steps(first, size, fixed[0], start, its_x)
            again = dict(zip(forward.outputs, [*last, *ys], strict=True))
            x = [again[source] if source else y for source, y in zip(sources, x, strict=True)]
            return _steps(eqn, size, fixed[1], carry, x)

        given = starts, _split(its_xs, size), _split(own, size)
        carry, ys = _over_chunks(eqn, size, chunk, init, given)
        return [*carry, *(jax.lax.collapse(y, 0, 2) for y in ys)]


def _keys_of(plan: Recomputation) -> Sequence[Hashable]:
    return [(plan, n) for n in range(len(plan.forward[0].inputs))] if plan.chunk else plan.inputs


def _scan_like(eqn: Equation, step: Any, init: Any, xs: Any, length: int) -> Any:
    return jax.lax.scan(step, init, xs, length, eqn.params["reverse"], eqn.params["unroll"])


def _steps(eqn: Equation, length: int, consts: Any, init: Any, xs: Any) -> Any:
    """Some of the steps of a loop."""

    def step(carry: list[Any], x: list[Any]) -> Any:
        results = evaluate(LoopLayout.of(eqn).body, [*consts, *carry, *x])
        return results[: len(init)], results[len(init) :]

    return _scan_like(eqn, step, init, xs, length)


def _over_chunks(eqn: Equation, size: int, chunk: Any, init: Any, xs: Any) -> Any:
    return jax.lax.scan(chunk, init, xs, eqn.params["length"] // size, eqn.params["reverse"])


def _split(arrays: Any, size: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), arrays)


def _placed(arrays: Sequence[Any], shardings: Any) -> list[Any]:
    constrain = jax.lax.with_sharding_constraint
    return [constrain(x, shardings[n]) if n in shardings else x for n, x in enumerate(arrays)]


def _behind_barrier(*groups: Any) -> Any:
    """Pass arrays through the barrier of a differentiated checkpoint, as this JAX lowers it.

    It keeps XLA from merging the second computation with the first. A group that is a dict may
    have any keys.
    """
    leaves, tree = jax.tree.flatten([[*x.values()] if isinstance(x, dict) else x for x in groups])
    traced = [n for n, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    if operands := [leaves[n] for n in traced]:
        [eqn] = jax.make_jaxpr(jax.checkpoint(lambda *xs: xs))(*operands).eqns
        results = bind(eqn.primitive, operands, eqn.params | {"differentiated": True})
        for n, result in zip(traced, results, strict=True):
            leaves[n] = result
    pairs = zip(groups, jax.tree.unflatten(tree, leaves), strict=True)
    return [dict(zip(x, y, strict=True)) if isinstance(x, dict) else y for x, y in pairs]

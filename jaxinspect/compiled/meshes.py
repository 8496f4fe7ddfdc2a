"""The meshes of a program, and layouts and groups of devices in the words of their axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from ..jaxpr.bodies import walk
from ..jaxpr.interpreter import interpret
from ..jaxpr.jaxprs import Jaxpr, evaluate, open_jaxpr
from ..jaxpr.jit_options import JitOptions
from ..jaxpr.mesh_axes import is_named
from ..model.collectives import Layout
from ..pysource.sites import at_user
from ..render import units
from .replica_groups import Groups

Axes = dict[str, int]
Spec = tuple[tuple[str, ...], ...]
"""For each dimension of an array, the mesh axes that split it, the outermost first."""


def _placements(jaxpr: Jaxpr | None, options: JitOptions) -> Iterator[Any]:
    """Every sharding and mesh that the program mentions, those of its arguments first."""
    yield from (*options.in_shardings.values(), *options.out_shardings.values(), options.mesh)
    if jaxpr is not None:
        yield from (getattr(x.aval, "sharding", None) for x in open_jaxpr(jaxpr).invars)
        yield from (getattr(x, "sharding", None) for x in getattr(jaxpr, "consts", ()))
        for path in walk(jaxpr):
            params = path[-1].params
            yield from (params.get("mesh"), params.get("sharding"))
            for name in ("in_shardings", "out_shardings", "devices"):
                yield from params.get(name) or ()


def meshes_of(jaxpr: Jaxpr | None, options: JitOptions) -> list[Any]:
    """The meshes of several devices, concrete or abstract."""
    found = {id(y): y for x in _placements(jaxpr, options) for y in [getattr(x, "mesh", x)]}
    meshes = (x for x in found.values() if isinstance(x, Mesh | AbstractMesh))
    return [x for x in dict.fromkeys(meshes) if x.size > 1]


def pmap_axes(jaxpr: Jaxpr | None) -> Axes:
    """Before JAX 0.8, `pmap` has no mesh. These are the axes of its deepest nesting."""
    paths = walk(jaxpr) if jaxpr is not None else ()
    nests = ([x.params for x in path if x.primitive.name == "xla_pmap"] for path in paths)
    deepest = max(nests, key=len, default=[])
    return {_name(x["axis_name"], n): x["axis_size"] for n, x in enumerate(deepest)}


def pmap_as_shard_map(jaxpr: Jaxpr) -> Callable[..., list[Any]] | None:
    """For a jaxpr that is one such `pmap`. Under jit, that would gather all of its results."""
    eqns = open_jaxpr(jaxpr).eqns
    if len(eqns) != 1 or eqns[0].primitive.name != "xla_pmap" or len(axes := pmap_axes(jaxpr)) > 1:
        return None
    params, name = eqns[0].params, eqns[0].params["axis_name"]
    mesh = Mesh(_devices_for(params["name"], axes), (name,))

    def specs(axes: Sequence[int | None]) -> tuple[Any, ...]:
        return tuple(jax.P() if x is None else jax.P(*[None] * x, name) for x in axes)

    def each(*shards: Any) -> tuple[Any, ...]:
        pairs = zip(shards, params["in_axes"], strict=True)
        results = evaluate(
            params["call_jaxpr"], [x if n is None else x.squeeze(n) for x, n in pairs]
        )
        pairs = zip(results, params["out_axes"], strict=True)
        return tuple(x if n is None else jax.lax.expand_dims(x, [n]) for x, n in pairs)

    ends: Any = {"in_specs": specs(params["in_axes"]), "out_specs": specs(params["out_axes"])}
    mapped = jax.shard_map(each, mesh=mesh, check_vma=False, **ends)
    return lambda *inputs: interpret(jaxpr, inputs, lambda _n, _eqn, xs: ([*mapped(*xs)], {}))[0]


def axes_of(mesh: Any) -> Axes:
    return {_name(name, n): size for n, (name, size) in enumerate(mesh.shape.items())}


def _name(axis: Any, position: int) -> str:
    return (
        axis
        if isinstance(axis, str) and is_named(axis)
        else "devices" + (str(position) if position else "")
    )


def spans_devices(jaxpr: Jaxpr | None, options: JitOptions) -> bool:
    if any(x.num_devices > 1 for x in options.in_shardings.values()):
        return True
    return bool(meshes_of(jaxpr, options)) or math.prod(pmap_axes(jaxpr).values()) > 1


def on_real_devices(name: str, jaxpr: Jaxpr, options: JitOptions) -> JitOptions:
    """Put a program that has only an `AbstractMesh` on the devices at hand."""
    meshes = meshes_of(jaxpr, options)
    if sizes := pmap_axes(jaxpr):
        _devices_for(name, sizes)
    if not any(isinstance(x, AbstractMesh) for x in meshes):
        return options
    given = next((x for x in meshes if isinstance(x, Mesh)), None)

    @cache
    def real(mesh: Any) -> Any:
        has_enough = given is not None and given.size == mesh.size
        devices = given.devices if given and has_enough else _devices_for(name, axes_of(mesh))
        return Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names, mesh.axis_types)

    def placed(shardings: Any) -> dict[int, Any]:
        return {
            n: NamedSharding(real(x.mesh), x.spec)
            if isinstance(getattr(x, "mesh", None), AbstractMesh)
            else x
            for n, x in shardings.items()
        }

    return replace(
        options,
        in_shardings=placed(options.in_shardings),
        out_shardings=placed(options.out_shardings),
        mesh=options.mesh or (None if given else real(meshes[0])),
    )


def _devices_for(name: str, axes: Axes) -> Any:
    needed, devices = math.prod(axes.values()), jax.devices()
    if needed > len(devices):
        mesh = ", ".join(f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(
            f"{at_user()}`{name}` needs {needed:,} devices for mesh({mesh}), but JAX has "
            f"{units.count(len(devices), devices[0].platform + ' device')}. Compiling runs "
            "nothing, so CPU devices will do. Before any other use of JAX, call "
            f'jax.config.update("jax_num_cpu_devices", {needed})'
            + ("" if devices[0].platform == "cpu" else ', and set "jax_platforms" to "cpu"')
            + ". In a notebook, restart the kernel first."
        )
    return np.array(devices[:needed])


class Geometry:
    """Names the layouts and groups of one executable. Devices go by their place in it.

    A program may view its devices through several meshes. The first that fits is used.
    """

    def __init__(self, meshes: Sequence[Axes], count: int) -> None:
        fitting = [x for x in meshes if math.prod(x.values()) == count]
        self.meshes, self.count = fitting or [{"devices": count}], count
        self._layouts: dict[tuple[tuple[int, ...], tuple[int, ...]], Layout] = {}
        self._specs: dict[Layout, tuple[Axes, Spec]] = {}
        self._axes: dict[Groups, tuple[str, ...]] = {}

    def layout(self, parts: tuple[int, ...], blocks: tuple[int, ...]) -> Layout:
        if (parts, blocks) not in self._layouts:
            self._layouts[parts, blocks] = self._named(parts, blocks)
        return self._layouts[parts, blocks]

    def whole(self, rank: int) -> Layout:
        return self.layout((1,) * rank, (0,) * self.count)

    def without(self, layout: Layout, axes: Sequence[str]) -> Layout | None:
        """The layout after gathering along these axes. None if it has no `PartitionSpec`."""
        if layout not in self._specs:
            return None
        mesh, spec = self._specs[layout]
        return self.layout(*_tiling(mesh, [[x for x in names if x not in axes] for names in spec]))

    def axes_of(self, groups: Groups, are_pairs: bool) -> tuple[str, ...]:
        """The axes along which the members of a group lie apart."""
        if groups not in self._axes:
            members = np.array(groups or [range(self.count)])
            found = [(x, _axes_within(x, members)) for x in self.meshes]
            exact = (y for x, y in found if math.prod(map(x.__getitem__, y)) == members.shape[1])
            self._axes[groups] = found[0][1] if are_pairs else next(exact, found[0][1])
        return self._axes[groups]

    def _named(self, parts: tuple[int, ...], blocks: tuple[int, ...]) -> Layout:
        if -1 in blocks:
            return Layout(f"on device {blocks.index(0)} alone", (), parts, blocks)
        for mesh in self.meshes:
            spec = _spec_on(mesh, parts, blocks)
            if _tiling(mesh, spec) == (parts, blocks):
                entries = (repr(x[0] if len(x) == 1 else x or None) for x in spec)
                axes = tuple(x for names in spec for x in names)
                layout = Layout(f"P({', '.join(entries) if axes else ''})", axes, parts, blocks)
                self._specs[layout] = mesh, spec
                return layout
        axes = tuple({x: 0 for names in _spec_on(self.meshes[0], parts, blocks) for x in names})
        text = f"in {'×'.join(map(str, parts))} blocks along {', '.join(map(repr, axes))}"
        return Layout(text, axes, parts, blocks)


def _axes_within(mesh: Axes, members: Any) -> tuple[str, ...]:
    places = np.unravel_index(members, [*mesh.values()])
    return tuple(name for name, x in zip(mesh, places, strict=True) if (x != x[:, :1]).any())


def _spec_on(mesh: Axes, parts: tuple[int, ...], blocks: tuple[int, ...]) -> Spec:
    """For each dimension, the axes along which its block changes, the longest stride first."""
    spec = []
    for index in np.unravel_index(np.reshape(blocks, [*mesh.values()]), parts) if parts else ():
        strides = {x: np.abs(np.diff(index, axis=n)).max(initial=0) for n, x in enumerate(mesh)}
        spec.append(tuple(sorted((x for x in mesh if strides[x]), key=lambda x: -strides[x])))
    return tuple(spec)


def _tiling(mesh: Axes, spec: Sequence[Sequence[str]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The `parts` and `blocks` of a layout."""
    places = dict(zip(mesh, np.indices([*mesh.values()]), strict=True))
    blocks = np.zeros([*mesh.values()], int)
    for name in (x for names in spec for x in names):
        blocks = blocks * mesh[name] + places[name]
    parts = tuple(math.prod(mesh[x] for x in names) for names in spec)
    return parts, tuple(blocks.ravel().tolist())

"""Names the instance that each node belongs to, such as `model.blocks[4].attention`.

All blocks of a model share their code, but each reads its own parameters. So a call is named after
the container of the arguments that it reads. That needs only the jaxpr, and so it works for a
function that was traced before the recording too.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model import Body, Call, Graph, Node, Value
from ..model.paths import Steps, is_index, steps_of
from ..model.primitives import LOOPS, passed_into
from ..pysource.frames import Owner
from ..pysource.sites import Site
from .calls import CallSites


@dataclass(eq=False, slots=True)
class _Scope:
    """A call, or one iteration of a Python loop."""

    call: Call | None = None
    code: Hashable = None
    """Equal for scopes that run the same code. None for one that cannot be an instance."""
    class_name: str = ""
    caller: Site | None = None
    children: list["_Scope"] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    reads: set[Steps] = field(default_factory=set)
    """The paths of the arguments that it reads, or that its children do."""
    holds_users_code: bool = False
    path: Steps = ()
    iteration: "_Scope | None" = None
    """The loop iteration that its latest child was in."""
    _sorted_reads: list[Steps] | None = None

    @property
    def is_module(self) -> bool:
        """Whether it calls a layer. A library callable that wraps the user's code is none."""
        if self.call is None or self.call.kind != "module":
            return False
        return not (self.call.is_library and self.holds_users_code)

    @property
    def makes_floats(self) -> bool:
        return any(y.type.is_inexact for x in self.walk() for n in x.nodes for y in n.outputs)

    def steps_shared_with_others(self, container: Steps) -> int:
        """The most steps that `container` has in common with a path read from outside it."""
        reads = self._sorted_reads = self._sorted_reads or sorted(self.reads)
        start = bisect_left(reads, container)
        end = bisect_right(reads, container, start, key=lambda path: path[: len(container)])
        neighbours = reads[max(start - 1, 0) : start] + reads[end : end + 1]
        return max((len(_common_prefix(container, path)) for path in neighbours), default=0)

    def walk(self) -> Iterator["_Scope"]:
        yield self
        for child in self.children:
            yield from child.walk()


def name_instances(
    graph: Graph,
    sites: Mapping[Call, CallSites],
    classes: Mapping[str, frozenset[str]],
    captured: Mapping[Value, str],
) -> None:
    """Set each node's `module`, and the `path` of each call that is an instance.

    `classes` has the class names of each callable container, bases included, by path. `captured`
    has the paths of the constants that belong to a model which the function closes over.
    """
    paths = {x: steps_of(x.name) for x in graph.inputs if x.name}
    paths |= {x: steps_of(name) for x, name in captured.items()}
    if not classes and all(len(path) == 1 for path in paths.values()):
        return
    root = _Scope()
    _ScopeTree(sites, dict(paths)).add(graph.body, root)
    _gather_reads(root)
    trained = {path for value, path in paths.items() if value.has_gradient}
    trained |= _frozen(root, trained, paths)
    _Namer(root, classes, trained).name_children(root, (), root, in_module=False)
    for node in graph.nodes:
        if node.phase == "backward" and node.primal is not None:
            node.module = graph.nodes[node.primal].module


def _frozen(root: _Scope, trained: set[Steps], paths: Mapping[Value, Steps]) -> set[Steps]:
    """The parameters of the layers that no gradient reaches, in a model whose others it does."""
    models = {path[0] for path in trained}
    arrays = {y for x, y in paths.items() if x.shape and x.type.is_inexact and y[0] in models}
    layers = (x for x in root.walk() if x.is_module and x.reads.isdisjoint(trained))
    return {path for layer in layers for path in layer.reads & arrays}


class _ScopeTree:
    def __init__(self, sites: Mapping[Call, CallSites], sources: dict[Value, Steps]) -> None:
        self._sites = sites
        self._sources = sources
        """For each value that is made from just one argument, as by a cast, that argument."""
        self._mixed: set[Value] = set()
        self._scopes: dict[Call, _Scope] = {}

    def add(self, body: Body, outer: _Scope) -> None:
        sources, mixed = self._sources, self._mixed
        for node in body.nodes:
            if node.phase == "backward":
                mixed.update(node.outputs)
                continue
            scope = self._scope_of(node.call, outer)
            scope.nodes.append(node)
            read = {sources[x] for x in node.inputs if x in sources}
            if node.bodies:
                self._add_bodies(node, scope)
                continue
            scope.reads |= read
            if len(read) > 1 or not mixed.isdisjoint(node.inputs):
                mixed.update(node.outputs)
            elif read:
                sources.update(dict.fromkeys(node.outputs, read.pop()))

    def _add_bodies(self, node: Node, scope: _Scope) -> None:
        for body in node.bodies:
            self._pass_on(passed_into(node, body))
            self.add(body, scope)
        if len(node.bodies) == 1 and node.op not in LOOPS:
            self._pass_on(zip(node.bodies[0].outputs, node.outputs, strict=False))
        else:
            self._mixed.update(node.outputs)

    def _pass_on(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        for before, after in pairs:
            if before in self._sources:
                self._sources[after] = self._sources[before]
            elif before in self._mixed:
                self._mixed.add(after)

    def _scope_of(self, call: Call | None, outer: _Scope) -> _Scope:
        if call is None:
            return outer
        if call not in self._scopes:
            caller, own = self._sites.get(call, (None, None))
            scope = _iteration_of(self._scope_of(call.parent, outer), caller)
            if own:
                class_name = ["", *own.code.co_qualname.split(".")][-2]
                is_per_leaf = call.parent is not None and call.parent not in self._sites  # tree.map
                code = None if call.is_library or is_per_leaf else own.code
                scope.children.append(_Scope(call, code, class_name, caller))
                scope = scope.children[-1]
            self._scopes[call] = scope
        return self._scopes[call]


def _iteration_of(scope: _Scope, site: Site | None) -> _Scope:
    """The loop iteration in `scope` that a call from `site` belongs to, else `scope` itself."""
    if site is None:
        return scope.iteration or scope
    if not site.loops or site.owner is not Owner.USER:
        scope.iteration = None
        return scope
    iteration, loop = scope.iteration, (site.code, max(site.loops))
    if not (
        iteration
        and iteration.code == loop
        and iteration.caller
        and iteration.caller.offset < site.offset
    ):
        iteration = scope.iteration = _Scope(code=loop)
        scope.children.append(iteration)
    iteration.caller = site
    return iteration


def _gather_reads(scope: _Scope) -> None:
    for child in scope.children:
        _gather_reads(child)
        scope.reads |= child.reads
        scope.holds_users_code |= child.holds_users_code or child.code is not None


class _Namer:
    def __init__(
        self, root: _Scope, classes: Mapping[str, frozenset[str]], trained: set[Steps]
    ) -> None:
        self._trained, self._typed = trained, set(map(steps_of, classes))
        self._instances: dict[str, dict[Steps, None]] = defaultdict(dict)
        for path, names in classes.items():
            for name in names:
                self._instances[name][steps_of(path)] = None
        self._containers: dict[Hashable, set[Steps]] = defaultdict(set)
        """For each function, the parts of the arguments that its calls work on."""
        for scope in root.walk():
            if scope.code is not None and len(common := self._common_container(scope.reads)) > 1:
                self._containers[scope.code].add(common)

    def name_children(self, scope: _Scope, path: Steps, holder: _Scope, in_module: bool) -> None:
        """Name the scopes under `scope`. `holder` is the innermost one with a path, `path`."""
        text = "".join(path)
        for node in scope.nodes:
            node.module = text
        if scope.call or scope is holder:  # A layer's position counts over all steps of a loop.
            siblings = [y for x in scope.children for y in ([x] if x.call else x.children)]
            for child in siblings:
                child.path = self._path_of(child, path, holder, in_module)
            self._name_by_position(siblings)
        for child in scope.children:
            if child.call is None and all(x.reads != child.reads for x in child.children):
                child.path = self._path_of(child, path, holder, in_module)
            if child.call and child.path:
                child.call.path = "".join(child.path)
            inner = child if child.path else holder
            self.name_children(child, child.path or path, inner, in_module or child.is_module)

    def _path_of(self, scope: _Scope, outer: Steps, holder: _Scope, in_module: bool) -> Steps:
        if scope.is_module and not scope.makes_floats:  # Such as a stream of random keys.
            return ()
        if instances := self._instances.get(scope.class_name):
            is_super = scope.caller is not None and scope.caller.text.startswith("super(")
            if outer in instances and (
                is_super or not (scope.call and scope.call.kind == "module")
            ):
                return ()
            return _read_most(scope, outer, instances) or _named_by_caller(scope, outer, instances)
        if scope.is_module:
            path = self._container_of(scope, outer, holder) or _by_scope(scope, outer, holder)
            is_another_class = any(path[:end] in self._typed for end in range(len(path) + 1))
            return () if is_another_class else path
        # A plain function is a layer if its calls work on different parts of the arguments.
        if in_module or len(self._containers[scope.code]) < 2:
            return ()
        if any(x.is_module for x in scope.walk()):
            return ()
        path = self._container_of(scope, outer, holder)
        return path if len(path) > 1 else ()

    def _common_container(self, reads: set[Steps]) -> Steps:
        """Where the parameters among `reads` lie: they have a gradient, or outnumber the data."""
        by_argument = defaultdict(list)
        for path in sorted(reads & self._trained or reads):
            by_argument[path[0]].append(path)
        paths = max(by_argument.values(), key=lambda x: (len(x), len(x[0])), default=[()])
        return _common_prefix(paths[0], paths[-1])

    def _container_of(self, scope: _Scope, outer: Steps, holder: _Scope) -> Steps:
        """The path of a layer whose parameters are in plain containers, such as dicts."""
        common = self._common_container({x for x in scope.reads if x[: len(outer)] == outer})
        if len(common) <= len(outer) or (len(common) == 1 and common in scope.reads):
            return ()
        # A block whose only parameters are one layer's is the outermost container of just those.
        length = max(len(outer), holder.steps_shared_with_others(common)) + 1
        while length < len(common) and is_index(common[length]):
            length += 1
        return common[:length]

    def _name_by_position(self, siblings: Sequence[_Scope]) -> None:
        """Name layers without parameters by position, where a loop takes a list in order."""
        loops = defaultdict(list)
        for scope in siblings:
            if scope.is_module:
                loops[scope.caller].append(scope)
        for scopes in loops.values():
            named = [x.path for x in scopes if x.path and is_index(x.path[-1])]
            indices = [int(path[-1][1:-1]) for path in named]
            lists = {path[:-1] for path in named}
            if len(named) < 2 or len(lists) > 1 or indices != sorted(set(indices)):
                continue
            for name in {x.class_name for x in scopes if not x.path}:
                calls = [x for x in scopes if x.class_name == name]
                paths = [x for x in self._instances.get(name, ()) if x[:-1] in lists]
                if len(calls) == len(paths):
                    for scope, path in zip(calls, paths, strict=True):
                        scope.path = scope.path or path


def _read_most(scope: _Scope, outer: Steps, instances: Mapping[Steps, None]) -> Steps:
    """The instance whose parameters a scope reads most. It may be passed another's too."""
    inside: Counter[Steps] = Counter()
    elsewhere: Counter[Steps] = Counter()
    for path in scope.reads:
        is_inside = path[: len(outer)] == outer
        ends = range(len(outer) + 1 if is_inside else 1, len(path))
        if found := next((path[:end] for end in ends if path[:end] in instances), None):
            (inside if is_inside else elsewhere)[found] += 1
    ranked = (inside or elsewhere).most_common(2)
    is_clear = len(ranked) == 1 or (len(ranked) == 2 and ranked[0][1] > ranked[1][1])
    return ranked[0][0] if is_clear else ()


def _named_by_caller(scope: _Scope, outer: Steps, instances: Mapping[Steps, None]) -> Steps:
    """For a layer without parameters: the only one of its class, or the one that is called."""
    inside = [x for x in instances if len(x) > len(outer) and x[: len(outer)] == outer]
    if len(inside) > 1 and scope.caller:
        called = scope.caller.function_text
        spelled = ((x, "".join(x[len(outer) :])) for x in inside)
        inside = [x for x, text in spelled if re.search(rf"{re.escape(text)}(?![\w\[])", called)]
    return inside[0] if len(inside) == 1 else ()


def _by_scope(scope: _Scope, outer: Steps, holder: _Scope) -> Steps:
    """The path of a Linen layer without parameters, from the named scope that it opens."""
    if not (outer and holder.is_module):
        return ()
    own, around = _named_scopes(scope), _named_scopes(holder)
    is_its_own = bool(around) and own[:-1] == around and own[-1].isidentifier()
    return (*outer, f"[{own[-1]!r}]") if is_its_own else ()


def _named_scopes(scope: _Scope) -> Steps:
    stacks = [node.scopes for x in scope.walk() for node in x.nodes if node.scopes]
    return _common_prefix(min(stacks), max(stacks)) if stacks else ()


def _common_prefix(a: Steps, b: Steps) -> Steps:
    pairs = enumerate(zip(a, b, strict=False))
    return a[: next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))]

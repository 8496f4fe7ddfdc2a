"""Spells out a parameter or a callback in full, so that its hash changes whenever it does."""

import dataclasses
import dis
import re
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from .._jax import core
from ..jaxpr.digests import digest_of
from ..jaxpr.jaxprs import JAXPR_TYPES, Atom, Literal, open_jaxpr
from ..pysource.frames import Owner, owner_of
from ..pysource.functions import closure_of, layers_of, name_of
from ..pysource.peeking import peek

ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DEEPEST = 8
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.dtype, Enum)
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "pop", "setdefault", "update"}


def exact_param(value: Any, depth: int = _DEEPEST) -> object:
    """Plain data whose `repr` is the same for equal parameters, in any process."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | jax.Array):
        return digest_of(value)
    if isinstance(value, _SCALARS):
        return str(value)
    if not depth or isinstance(value, core.DebugInfo):
        return None
    inner = partial(exact_param, depth=depth - 1)
    if isinstance(value, tuple | list):
        return [*map(inner, value)]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(x)) for x in value)
    if isinstance(value, Mapping):
        return [(inner(key), inner(x)) for key, x in value.items()]
    if isinstance(value, JAXPR_TYPES):  # Such as the index map of a Pallas block.
        eqns = open_jaxpr(value).eqns
        atoms = [*(x for eqn in eqns for x in eqn.invars), *open_jaxpr(value).outvars]
        order: dict[Atom, int] = {var: n for n, var in enumerate(open_jaxpr(value).invars)}
        reads = [str(x.val) if type(x) is Literal else order.get(x) for x in atoms]
        return [eqn.primitive.name for eqn in eqns], reads
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [inner(peek(value, x.name)) for x in dataclasses.fields(value)]
    if callable(value):
        return exact_function(value, depth - 1)
    kind: Any = type(value)
    if kind.__repr__ is object.__repr__:
        return kind.__name__, inner(peek(value, "__dict__"))
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return ADDRESS.sub("", str(value))


def exact_function(function: Any, depth: int = _DEEPEST) -> object:
    """A function's instructions and the plain values that they name, without names or lines.

    What the function itself changes, such as a counter of its calls, is left out.
    """
    layers = layers_of(function)
    innermost = layers[-1]
    given = [(x.args, x.keywords) for x in layers if isinstance(x, partial)]
    if not isinstance(innermost, FunctionType):
        return name_of(function), _read(given, set(), True, depth)
    code, variables = innermost.__code__, closure_of(innermost)
    if owner_of(code.co_filename) is not Owner.USER:
        wrapped = [x for x in variables.values() if isinstance(x, FunctionType)]
        return innermost.__qualname__, _read([given, wrapped], set(), True, depth)
    steps = list(_instructions(code))
    stored = {x.argval for x in steps if x.opname in _STORES}
    names = {x.argval for x in steps if x.opcode in dis.hasname} - stored
    is_read_only = not names & _MUTATORS and all(x.opname != "STORE_SUBSCR" for x in steps)
    variables = innermost.__globals__ | variables
    owners = [x.__self__ if isinstance(x, MethodType) else x for x in layers[:-1]]

    def read(value: Any) -> object:
        return _read(value, names, is_read_only, depth)

    def operand(step: dis.Instruction) -> object:
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval in variables:
            return None if step.argval in stored else read(variables[step.argval])
        if step.opcode in dis.hasconst:
            return None if isinstance(step.argval, CodeType) else exact_param(step.argval)
        return step.argval if step.opcode in dis.hasname and step.argval in names else step.arg

    owners = [x for x in owners if not isinstance(x, FunctionType | partial)]
    bound = given, owners, innermost.__defaults__, innermost.__kwdefaults__
    return [(x.opname, operand(x)) for x in steps], [*map(read, bound)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if step.opname != "NOP":
            yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)


def _read(value: Any, names: set[str], is_read_only: bool, depth: int) -> object:
    """What a function that uses the attributes `names` can get out of `value`."""
    if isinstance(value, (*_SCALARS, np.generic, jax.Array)):
        return exact_param(value)
    if isinstance(value, ModuleType | type):
        return value.__name__
    if not depth or (isinstance(value, list | dict | np.ndarray) and not is_read_only):
        return None
    if isinstance(value, np.ndarray):
        return digest_of(value)
    inner = partial(_read, names=names, is_read_only=is_read_only, depth=depth - 1)
    if isinstance(value, tuple | list):
        return [*map(inner, value)]
    if isinstance(value, dict):
        return [*map(inner, value.items())]
    attributes = peek(value, "__dict__", {})
    held = [inner(attributes[name]) for name in sorted(names) if name in attributes]
    # Half the depth, as helpers that call each other would be read many times over.
    return held, exact_function(value, depth // 2) if callable(value) else None

"""No key, cache or subcall takes an object for one that holds something else."""

from collections import defaultdict, deque
from dataclasses import InitVar, dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import enable_x64

import jaxinspect as ji


@dataclass
class Grid:
    spacing: InitVar[float]

    def __post_init__(self, spacing):
        self.points = np.arange(3) * spacing

    @cached_property
    def lookup(self):
        return lambda: self.points


@dataclass(slots=True)
class Base:
    n: int = 1


class Slotted(Base):
    __slots__ = ("__scale",)

    def __init__(self, scale):
        self.n, self.__scale = 1, scale


class Tagged(tuple):
    def __new__(cls, tag):
        self = super().__new__(cls)
        self.tag = tag
        return self


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


class Plain:
    def __init__(self, gain):
        self.gain = gain


@jax.tree_util.register_pytree_node_class
class Node(Plain):
    """Flattening it loses `gain`."""

    def tree_flatten(self):
        return (), None

    @classmethod
    def tree_unflatten(cls, *_):
        return cls(0)


@pytest.mark.parametrize(
    "make",
    [
        Grid,
        Slotted,
        Tagged,
        Node,
        lambda n: Caseless("aA"[n - 1]),
        lambda n: deque(maxlen=n),
        lambda n: defaultdict([int, list][n - 1]),
        lambda n: dict.fromkeys(["ab", "ba"][n - 1]),
    ],
)
def test_whatever_an_object_holds_is_in_its_fingerprint(make):
    assert ji.fingerprint(make(1)) == ji.fingerprint(make(1)) != ji.fingerprint(make(2))


def test_an_opaque_attribute_is_refused_unless_it_is_derived():
    grid = Grid(1)
    grid.lookup()
    assert ji.fingerprint(grid) == ji.fingerprint(grid)
    grid.extra = Plain(1)
    with pytest.raises(TypeError, match=r"`value\.extra`: it is an opaque Plain"):
        ji.fingerprint(grid)


def test_a_change_to_a_pytrees_static_object_is_seen():
    settings = Plain(1)
    tree = jax.tree_util.Partial(partial(lambda s: s, settings))
    before = ji.fingerprint(tree)
    settings.gain = 2
    assert ji.fingerprint(tree) != before


def test_no_caller_can_change_a_cached_array():
    cache, table = ji.ScopedCache("tables"), np.zeros(2)
    first = cache.get("key", lambda: {"parts": (table, 1)})
    table[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        first["parts"][0][1] = 1
    assert cache.get("key", dict)["parts"][0].tolist() == [0, 0]


def test_a_value_is_not_reused_at_another_precision():
    cache = ji.ScopedCache("tables")
    assert cache.get("key", lambda: jnp.ones(1)).dtype == "float32"
    with enable_x64():
        assert cache.get("key", lambda: jnp.ones(1)).dtype == "float64"


@dataclass
class Config:
    gain: object


@pytest.mark.parametrize("kind", [Config, Plain, SimpleNamespace])
@pytest.mark.parametrize("wrap", [float, np.array, jnp.array])
def test_accelerate_sees_a_change_to_a_static_argument(kind, wrap):
    scaled = ji.accelerate(lambda x, config: x * config.gain.gain)
    config = kind(gain=kind(gain=wrap(2.0)))
    assert scaled(1.0, config) == 2
    config.gain.gain = wrap(5.0)
    assert scaled(1.0, config) == jax.jit(lambda x: scaled(x, config))(1.0) == 5


def test_an_accelerated_method_is_traced_again_only_after_a_change():
    class Model(Plain):
        traces = 0

        @ji.accelerate
        def __call__(self, x):
            self.traces += 1
            return x * self.gain[0]

    model = Model(np.array([2.0]))
    assert (model(1.0), model(1.0), model.traces) == (2, 2, 1)
    model.gain[0] = 3
    assert (model(1.0), model(1.0), model.traces) == (3, 3, 2)


def test_an_integer_that_does_not_fit_is_refused_and_not_wrapped():
    shifted = jax.jit(ji.pure_callback(lambda n: np.int64(1) << np.int64(n), int))
    assert shifted(3) == 8
    with pytest.raises(Exception, match="1099511627776 does not fit in int32"):
        shifted(40).block_until_ready()

"""What the table of a sweep says of each task."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji


@dataclass(frozen=True)
class Config:
    width: int
    depth: int = 2


class Scores(NamedTuple):
    loss: float
    steps: int


def table_of(results):
    """Without the summary above, and the columns of times."""
    heading, *rows = (line.split() for line in str(results).splitlines()[1:])
    return [row[: heading.index("compile")] for row in (heading, *rows)]


def test_only_the_arguments_that_vary_have_columns():
    same = {"optimiser": "adam", "schedule": [1, 2], "data": jnp.ones(3)}
    tasks = [
        same | {"config": Config(width), "options": {"rate": rate, "decay": 0.0}}
        for width, rate in [(8, 0.1), (16, 0.100001)]
    ]
    assert table_of(ji.sweep(lambda **_: 1.5, tasks)) == [
        ["task", "config.width", "options.rate", "state", "value"],
        ["0", "8", "0.1", "done", "1.5"],
        ["1", "16", "0.100001", "done", "1.5"],
    ]


@pytest.mark.parametrize(
    ("value", "metrics"),
    [
        ({"test": {"loss": jnp.float32(0.25)}, "w": jnp.ones(3)}, {"test.loss": "0.25"}),
        (Scores(0.5, 100_001), {"loss": "0.5", "steps": "100001"}),
        ((jax.random.key(0), 2.0), {"[1]": "2"}),
    ],
)
def test_each_number_in_a_value_has_a_column(value, metrics):
    heading, row = table_of(ji.sweep(lambda: value, 1))
    assert dict(zip(heading[2:], row[2:], strict=True)) == metrics

"""No task sees what another did."""

import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxinspect as ji


def values(fn, tasks=2, **options):
    results = ji.sweep(fn, tasks, progress=False, **options)
    return [result.error or result.value for result in results]


def grow(index, log):
    log["items"].append(index)
    log["array"] += 1
    return len(log["items"]), log["array"].item()


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_task_changes_only_its_own_arguments(timeout):
    log = {"items": [], "array": np.zeros(1), "lock": threading.Lock()}
    assert values(grow, log=log, timeout=timeout) == [(1, 1), (1, 1)]
    assert values(grow, [{"index": 0, "log": log}] * 2, timeout=timeout) == [(1, 1), (1, 1)]
    assert values(partial(grow, log=log), timeout=timeout) == [(1, 1), (1, 1)]
    assert not log["items"]


def test_a_background_sweep_takes_its_arguments_as_they_were():
    go, items = threading.Event(), [1]
    handle = ji.sweep(
        lambda index, go, items: go.wait(60) and len(items), 2, wait=False, go=go, items=items
    )
    items.append(2)
    go.set()
    assert [result.value for result in handle.wait()] == [1, 1]


def test_a_task_may_donate_and_train_in_place():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def task(index, params, model, key):
        model.kernel[...] += 1
        return float(step(params)[0]), float(model.kernel[0, 0]), int(jax.random.bits(key))

    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    key = jax.random.key(0)
    expected = 1, 1, int(jax.random.bits(key))
    assert values(task, params=jnp.zeros(2), model=model, key=key) == [expected] * 2


@pytest.mark.parametrize("wait", [True, False])
def test_a_task_may_donate_a_large_array(wait):
    step, data = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**26 + 1)
    results = ji.sweep(lambda index, x: float(step(x)[0]), 2, x=data, wait=wait, progress=False)
    assert [x.error or x.value for x in (results if wait else results.wait())] == [1, 1]
    assert data[0] == 0


def test_an_argument_with_no_room_for_its_copy_is_refused():
    class Huge:
        def __deepcopy__(self, memo):
            raise MemoryError("no room")

    (error,) = values(lambda index, data: 0, 1, data=Huge())
    assert isinstance(error, MemoryError) and "close over it" in str(error)


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_tasks_change_to_jaxs_options_ends_with_it(timeout):
    def task(index):
        before = jax.config.jax_default_matmul_precision
        jax.config.update("jax_default_matmul_precision", "highest")
        return before

    assert values(task, timeout=timeout) == [None, None]
    assert jax.config.jax_default_matmul_precision is None


def test_an_iterator_is_copied_or_refused():
    def first(index, batches):
        return next(batches)

    assert values(first, batches=iter([7, 8])) == [7, 7]
    with pytest.raises(TypeError, match=r"test_isolation.py:\d+: `batches` is .*Pass a list"):
        values(first, batches=(x for x in [7, 8]))

"""The training loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...pysource.sites import at_user
from .attempt import curve
from .models import Parts, arrays_of, holds_nnx, parts_of, take_apart
from .tasks import in_brief


class Carried(NamedTuple):
    model: Any
    arguments: Any


class Step(NamedTuple):
    """A finding calls the results of a step by these names."""

    loss: jax.Array
    params: Any
    carried: Any
    state: Any
    key: Any
    is_finite: jax.Array


def minimise(
    fun: Callable[..., Any],
    model: Any,
    arguments: Mapping[str, Any],
    optimizer: Any,
    steps: int,
    key: jax.Array | None,
) -> tuple[Any, np.ndarray]:
    """The trained model, and the cost before each step. `key` gives `fun` a new key each step."""
    parts, params, carried = take_apart(model)
    if not jax.tree.leaves(params):
        raise TypeError(
            f"{at_user()}The factory returned {in_brief(model)}, which has nothing to train. "
            "Return floating-point arrays, or a pytree or module of them, or pass skip_opt=True."
        )
    # Data is an argument of the step. Closed over, it would be compiled into it.
    stateful = {name: x for name, x in arguments.items() if holds_nnx(x)}
    plain = {name: x for name, x in arguments.items() if name not in stateful}
    given, data = Parts(plain), jax.device_put(arrays_of(plain))
    # An NNX argument, such as `rngs`, changes from step to step as the model does.
    others = parts_of(stateful)
    carried = Carried(carried, others.split(stateful))

    # A recording names a wrapper after the `fun` that it closes over, and counts it as the user's.
    def step(params: Any, carried: Any, state: Any, data: Any, key: Any) -> Step:
        keywords = given.join(data)
        if key is not None:
            key, keywords["key"] = jax.random.split(key)

        def cost(params: Any) -> tuple[jax.Array, Any]:
            model, objects = parts.join(params, carried.model), others.join(*carried.arguments)
            value = checked_cost(fun(model, **keywords, **objects))
            return value, Carried(parts.split(model)[1], others.split(objects))

        (loss, changed), grads = jax.value_and_grad(cost, has_aux=True)(params)
        grads = jax.tree.map(jnp.conj, grads)  # For complex numbers, the direction of ascent.
        updates, state = optimizer.update(
            grads, state, params, value=loss, grad=grads, value_fn=lambda x: cost(x)[0]
        )
        params = jax.tree.map(lambda x, update: (x + update).astype(x.dtype), params, updates)
        finite = [jnp.isfinite(x).all() for x in (loss, *jax.tree.leaves(params))]
        return Step(loss, params, changed, state, key, jnp.stack(finite).all())

    compiled, state = jax.jit(step), _strongly_typed(optimizer.init(params))
    history: list[float] = []
    watched = curve.get()
    for _ in range(steps):
        taken = compiled(params, carried, state, data, key)
        history.append(float(taken.loss))
        if watched is not None:
            watched.append(history[-1])
        if np.isfinite(history[-1]):  # Else it could step on to a cost that hides the fault.
            _, params, carried, state, key, _ = taken
        if not taken.is_finite:  # The step at fault is then the last, which a recording has kept.
            break
    return parts.join(params, carried.model), np.array(history)


def _strongly_typed(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, tree)


def checked_cost(cost: Any) -> Any:
    is_number = isinstance(cost, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or np.shape(cost) != () or np.iscomplexobj(cost):
        raise TypeError(
            f"{at_user()}The cost is {in_brief(cost)}. Return one real number, such as a mean."
        )
    return cost

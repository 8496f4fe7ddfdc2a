"""`train()`, the usual task of a sweep."""

import difflib
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...pysource.frames import Owner
from ...pysource.functions import owner_of_function
from ...pysource.sites import at_user
from .attempt import curve
from .models import Parts, arrays_of, holds_nnx, parts_of, take_apart, with_own_state
from .results import Training
from .tasks import in_brief, named_by, parameters_of

AnyCallable = Callable[..., Any]
_LEARNING_RATE = 1e-2


def train(
    cost_fn: AnyCallable,
    factory: AnyCallable,
    *,
    optimizer: Any = "adam",
    steps: int = 100,
    metrics: AnyCallable | Sequence[AnyCallable] | Mapping[Any, AnyCallable] | None = None,
    seed: int = 0,
    skip_opt: bool = False,
    tag: Any = None,
    return_kwargs: bool = False,
    **kwargs: Any,
) -> Training:
    """Build parameters or a model with `factory`, and minimise `cost_fn(model)` with Optax.

        result = jaxinspect.train(cost, init, steps=500, learning_rate=0.1, width=32)
        result.cost, result.optimized, result.history, result.metrics

    Each of `kwargs` goes to every one of the factory, the cost, the optimiser and the metrics that
    names it, but an optimiser of Optax's gets none that the cost or the factory names.
    Those that name `seed` or `steps` get these too, and a `key` is made from `seed`.

    `optimizer` is one of Optax's, by name, as its function or already built. `metrics` are called
    on the trained model. With `skip_opt`, the model is only built and measured.
    """
    optax = _optax()
    measures = _functions_in(metrics)
    _check(cost_fn, factory, measures, steps)
    make_optimizer = _maker_of(optimizer, optax)
    functions = [(factory, 0), (make_optimizer, 0), *((x, 1) for x in (cost_fn, *measures))]
    keywords = Keywords(kwargs, functions)
    _warn_of_unused(keywords)
    needs_keys = "key" in keywords.named and "key" not in kwargs
    keys = jax.random.split(jax.random.key(seed), 3) if needs_keys else [None] * 3

    def arguments_of(function: AnyCallable, given: int, key: Any = None) -> dict[str, Any]:
        ours = {"seed": seed, "steps": steps, "key": key}
        named = named_by(function, given)
        offered = {name: x for name, x in ours.items() if name in named and x is not None}
        return offered | keywords.of(function, given)

    def measure(function: AnyCallable) -> Any:
        # On a copy, since running an NNX module changes its statistics and random streams.
        given = arguments_of(function, 1, keys[2]).items()
        return function(with_own_state(model), **{name: with_own_state(x) for name, x in given})

    model, history = factory(**arguments_of(factory, 0, keys[0])), np.zeros(0)
    if steps and not skip_opt:
        rate = named_by(make_optimizer).get("learning_rate")
        default = {"learning_rate": _LEARNING_RATE} if rate and rate.default is rate.empty else {}
        options = keywords.of(make_optimizer)
        if owner_of_function(make_optimizer) is not Owner.USER:
            options = _without_users(options, {*named_by(factory), *named_by(cost_fn, 1)})
        built = optax.with_extra_args_support(make_optimizer(**default | options))
        key = keys[1] if "key" in named_by(cost_fn, 1) else None
        model, history = minimise(cost_fn, model, arguments_of(cost_fn, 1), built, steps, key)
    cost = float(checked_cost(measure(cost_fn)))
    given = {"optimizer": optimizer, "steps": steps, "seed": seed, **kwargs}
    measured = _shaped_like(metrics, [measure(function) for function in measures])
    return Training(cost, model, history, measured, tag, given if return_kwargs else None)


class Keywords:
    """Routes each keyword to every function that names it, or else to those with `**kwargs`.

    `functions` pairs each function with the number of positional arguments that it will be given.
    """

    def __init__(
        self, given: Mapping[str, Any], functions: list[tuple[Callable[..., Any], int]]
    ) -> None:
        self._given = given
        self.named = {name for entry in functions for name in named_by(*entry)}
        self._unnamed = {name: x for name, x in given.items() if name not in self.named}
        is_open = any(_takes_any(function) for function, _ in functions)
        self.unused = [] if is_open else list(self._unnamed)

    def of(self, function: Callable[..., Any], given: int = 0) -> dict[str, Any]:
        named = {x: self._given[x] for x in named_by(function, given) if x in self._given}
        return named | (self._unnamed if _takes_any(function) else {})


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(x.kind is x.VAR_KEYWORD for x in parameters_of(function))


def _without_users(options: dict[str, Any], users: set[str]) -> dict[str, Any]:
    """Drop the optimiser options, such as `eps`, that the cost or the factory names."""
    if "learning_rate" in users and "learning_rate" in options:
        warnings.warn(
            f"{at_user()}The cost or the factory takes 'learning_rate', so the optimiser does not "
            "get it. To give it to both, pass "
            "optimizer=lambda learning_rate: optax.adam(learning_rate).",
            stacklevel=3,
        )
    return {name: value for name, value in options.items() if name not in users}


def _optax() -> ModuleType:
    try:
        return import_module("optax")
    except ImportError as error:
        raise ImportError(
            f"{at_user()}jaxinspect.train needs Optax. Run: pip install 'jaxinspect[train]'"
        ) from error


def _maker_of(optimizer: Any, optax: ModuleType) -> AnyCallable:
    if isinstance(optimizer, optax.GradientTransformation):
        return lambda: optimizer
    maker = getattr(optax, optimizer, None) if isinstance(optimizer, str) else optimizer
    if not callable(maker):
        raise ValueError(
            f"{at_user()}optimizer is {in_brief(optimizer)}. Pass one of Optax's, such as 'adam', "
            "optax.sgd or optax.adamw(1e-3)."
        )
    return maker  # type: ignore[no-any-return]


def _functions_in(metrics: Any) -> list[Any]:
    if isinstance(metrics, Mapping):
        return list(metrics.values())
    if isinstance(metrics, list | tuple):
        return list(metrics)
    return [] if metrics is None else [metrics]


def _shaped_like(metrics: Any, values: list[Any]) -> Any:
    if isinstance(metrics, Mapping):
        return dict(zip(metrics, values, strict=True))
    return values if isinstance(metrics, list | tuple) else next(iter(values), None)


def _check(cost_fn: Any, factory: Any, measures: list[Any], steps: Any) -> None:
    wanted = [
        ("cost_fn", cost_fn, "from the model to one number"),
        ("factory", factory, "that builds the model, such as `lambda: params`"),
        *(("A metric", x, "of the model, or a list or dict of them") for x in measures),
    ]
    for name, value, purpose in wanted:
        if not callable(value):
            raise TypeError(f"{at_user()}{name} is {in_brief(value)}. Pass a function {purpose}.")
    if not isinstance(steps, numbers.Integral) or int(steps) < 0:
        raise ValueError(f"{at_user()}steps is {in_brief(steps)}. Pass a whole number, 0 or more.")


def _warn_of_unused(keywords: Keywords) -> None:
    for name in keywords.unused:
        known = sorted(keywords.named | named_by(train).keys())
        close = difflib.get_close_matches(name, known, 1)
        warnings.warn(
            f"{at_user()}Neither the factory, the cost, the optimiser nor a metric takes {name!r}, "
            f"so it was not used. {f'Did you mean {close[0]!r}?' if close else 'Leave it out.'}",
            stacklevel=3,
        )


class Carried(NamedTuple):
    model: Any
    arguments: Any


class StepResult(NamedTuple):
    """The results of one training step. Findings refer to them by these field names."""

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
    """Train, and return the model and the cost before each step. `key` is split at each step."""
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
    def step(params: Any, carried: Any, state: Any, data: Any, key: Any) -> StepResult:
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
        return StepResult(loss, params, changed, state, key, jnp.stack(finite).all())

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

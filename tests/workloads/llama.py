"""A Llama-shaped model with AdamW, split over devices as in FSDP. It is given only as shapes.

    step, args = training(SEVEN_BILLION, jax.devices()[:8])
    step.lower(*args).compile()

Every matrix, and each of its two moments, is split along its first axis. So is the batch.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

optimizer = optax.adamw(3e-4, weight_decay=0.1)


@dataclass(frozen=True)
class Config:
    layers: int = 32
    width: int = 4096
    heads: int = 32
    hidden: int = 11008
    vocab: int = 32000
    tokens: int = 2048
    batch: int = 8
    is_scanned: bool = False
    """Whether the layers are stacked and run by `scan`, in place of a Python loop."""
    checkpointed: tuple[str, ...] = ()
    """The names of the functions to wrap in `jax.checkpoint`, as a user would by hand."""


SEVEN_BILLION = Config()
SMALL = Config(layers=3, width=128, heads=4, hidden=352, vocab=512, tokens=128)


def parameter_shapes(config):
    width, hidden = config.width, config.hidden
    block = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    block |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    block |= {"attention_norm": (width,), "mlp_norm": (width,)}
    stacked = {name: (config.layers, *shape) for name, shape in block.items()}
    shapes = {
        "embed": (config.vocab, width),
        "blocks": stacked if config.is_scanned else [block] * config.layers,
        "norm": (width,),
        "head": (width, config.vocab),
    }
    as_struct = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    return jax.tree.map(as_struct, shapes, is_leaf=lambda x: isinstance(x, tuple))


def rms_norm(scale, x):
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


def training(config, devices, donate=True):
    """The jitted step, and the shapes of its state and of a batch."""
    mesh = Mesh(np.array(devices), ("fsdp",))

    def along(axis):
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    def by_batch(x):
        return jax.lax.with_sharding_constraint(x, along(0))

    def edited(function):
        return jax.checkpoint(function) if function.__name__ in config.checkpointed else function

    @edited
    def attention(p, x):
        heads = (*x.shape[:2], config.heads, -1)
        q, k, v = (by_batch(x @ p[name]).reshape(heads) for name in ("query", "key", "value"))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), rotate(k)) / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -1e9)
        weights = jax.nn.softmax(scores)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return by_batch(mixed.reshape(x.shape) @ p["out"])

    @edited
    def mlp(p, x):
        gated = jax.nn.silu(by_batch(x @ p["gate"])) * by_batch(x @ p["up"])
        return by_batch(gated @ p["down"])

    @edited
    def block(p, x):
        x = x + attention(p, rms_norm(p["attention_norm"], x))
        return x + mlp(p, rms_norm(p["mlp_norm"], x))

    def loss(params, tokens):
        x = by_batch(params["embed"][tokens[:, :-1]])
        if config.is_scanned:
            x, _ = jax.lax.scan(lambda x, p: (block(p, x), None), x, params["blocks"])
        else:
            for p in params["blocks"]:
                x = block(p, x)
        logits = by_batch(rms_norm(params["norm"], x) @ params["head"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def train_step(state, tokens):
        value, gradient = jax.value_and_grad(loss)(state["params"], tokens)
        updates, moments = optimizer.update(gradient, state["moments"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, value

    def placed(path, x):
        is_stacked = config.is_scanned and "blocks" in jax.tree_util.keystr(path)
        is_matrix = x.ndim - is_stacked == 2
        sharding = along(int(is_stacked)) if is_matrix else NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params = parameter_shapes(config)
    state = {"params": params, "moments": jax.eval_shape(optimizer.init, params)}
    state = jax.tree.map_with_path(placed, state)
    tokens = jax.ShapeDtypeStruct((config.batch, config.tokens + 1), jnp.int32, sharding=along(0))
    results = jax.tree.map(lambda x: x.sharding, state), None
    step = jax.jit(train_step, donate_argnums=0 if donate else (), out_shardings=results)
    return step, (state, tokens)

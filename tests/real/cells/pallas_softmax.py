import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def softmax_kernel(x_ref, out_ref):
    x = x_ref[...]
    weights = jnp.exp(x - x.max(axis=-1, keepdims=True))
    out_ref[...] = weights / weights.sum(axis=-1, keepdims=True)


def softmax(x):
    rows = pl.BlockSpec((2, 8), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = pl.pallas_call(
        softmax_kernel, out, grid=(len(x) // 2,), in_specs=[rows], out_specs=rows, interpret=True
    )
    return call(x)


@jax.jit
def attend(queries, keys):
    return softmax(queries @ keys.T) @ keys


keys = jnp.arange(32.0).reshape(8, 4)
result = attend(keys[:6], keys)

"""A donated state from before the recording. A width shrinks until, late on, it is negative."""

import functools

import jax
import jax.numpy as jnp

EXPECT = {"kind": "nonfinite", "phase": "forward", "mentions": [["log"], ["2500", "2,500"]]}
START = {"width": jnp.full(4, 2499.5), "total": jnp.zeros(4)}


@functools.partial(jax.jit, donate_argnums=0)
def shrink(state):
    entropy = jnp.log(state["width"]).sum()  # <- here
    return {"width": state["width"] - 1, "total": state["total"] + entropy}, entropy


def main():
    state = START
    for _ in range(4000):
        state, entropy = shrink(state)
    return entropy

"""The array that .at[].set() returns is thrown away, so the ledger stays empty."""

import jax.numpy as jnp

EXPECT = {
    "kind": "lost-update",
    "mentions": [
        ["unused", "discard", "never used", "thrown", "in place", "new array", "not used"]
    ],
}


def main():
    ledger, balance = jnp.zeros(12), jnp.array(1000.0)
    for month in range(12):
        balance = balance * 1.004 + 50.0
        ledger.at[month].set(balance)  # <- here
    return ledger

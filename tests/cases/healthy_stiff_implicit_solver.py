"""An implicit solver copes with a stiff, coarser rod."""

import diffrax
import jax.numpy as jnp

EXPECT = {"kind": None}


def conduct(t, rod, _):
    padded = jnp.pad(rod, 1)
    return (padded[2:] - 2 * rod + padded[:-2]) * 30.0**2


def main():
    control = diffrax.PIDController(rtol=1e-3, atol=1e-5)
    term, solver = diffrax.ODETerm(conduct), diffrax.Kvaerno3()
    solution = diffrax.diffeqsolve(
        term, solver, 0.0, 0.2, None, jnp.ones(30), stepsize_controller=control
    )
    return solution.ys[0, 15]

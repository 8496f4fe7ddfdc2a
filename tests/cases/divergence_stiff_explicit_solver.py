"""An explicit solver on a finely meshed rod runs out of steps, because the problem is stiff."""

import diffrax
import jax.numpy as jnp

EXPECT = {
    "kind": "divergence",
    "mentions": [["step"], ["stiff", "implicit", "reject", "small", "max_steps"]],
}


def conduct(t, rod, _):
    padded = jnp.pad(rod, 1)
    return (padded[2:] - 2 * rod + padded[:-2]) * 300.0**2


def main():
    control = diffrax.PIDController(rtol=1e-3, atol=1e-5)
    term, solver = diffrax.ODETerm(conduct), diffrax.Tsit5()
    problem = term, solver, 0.0, 0.2, None, jnp.ones(300)
    solution = diffrax.diffeqsolve(*problem, stepsize_controller=control)  # <- here
    return solution.ys[0, 150]

import jax
import jax.numpy as jnp
import optimistix as optx


def residuals(params, data):
    times, readings = data
    return params["height"] * jnp.exp(-params["rate"] * times) - readings


def fitted_rate(readings):
    solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    start = {"height": jnp.array(1.0), "rate": jnp.array(1.0)}
    return optx.least_squares(residuals, solver, start, (times, readings)).value["rate"]


times = jnp.linspace(0, 2, 8)
sensitivity = jax.jit(jax.value_and_grad(fitted_rate))
result = [sensitivity(3 * jnp.exp(-0.7 * times))]
times = times + 0
result.append(sensitivity(2 * jnp.exp(-0.5 * times)))

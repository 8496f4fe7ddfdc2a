import blackjax
import jax
import jax.numpy as jnp


def banana(position):
    x, y = position["x"], position["y"]
    return -0.5 * (x**2 + 4 * (y - 0.5 * x**2) ** 2)


kernel = blackjax.nuts(banana, step_size=0.3, inverse_mass_matrix=jnp.ones(2))


@jax.jit
def sample(key, position):
    def advance(state, step_key):
        state, info = kernel.step(step_key, state)
        return state, (state.position, info.acceptance_rate)

    return jax.lax.scan(advance, kernel.init(position), jax.random.split(key, 50))[1]


result = sample(jax.random.key(0), {"x": 0.5, "y": 0.0})

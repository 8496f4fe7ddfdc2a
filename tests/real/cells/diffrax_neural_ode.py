import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp


class Field(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, t, y, args):
        return self.mlp(y) - 0.1 * y


def solve(field, times, start):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        times[0],
        times[-1],
        0.1,
        start,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-5),
        max_steps=64,
    )
    return solution.ys


def loss(field, times, path):
    error = solve(field, times, path[0]) - path
    return (error**2).sum(-1).mean()


@eqx.filter_jit
def train_step(field, times, path):
    value, gradient = eqx.filter_value_and_grad(loss)(field, times, path)
    return eqx.apply_updates(field, jax.tree.map(lambda g: -0.1 * g, gradient)), value


field = Field(eqx.nn.MLP(2, 2, 8, 1, activation=jnp.tanh, key=jax.random.key(0)))
times, result = jnp.linspace(0, 1, 5), []
path = jnp.stack([jnp.cos(times), jnp.sin(times)], axis=1)
for _ in range(3):
    field, value = train_step(field, times, path)
    result.append(value)

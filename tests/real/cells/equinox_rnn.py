import equinox as eqx
import jax
import jax.numpy as jnp
import optax


class Classifier(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.MLP

    def __init__(self, key):
        cell_key, head_key = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(2, 8, key=cell_key)
        self.head = eqx.nn.MLP(8, "scalar", 8, 2, key=head_key)

    def __call__(self, series):
        def advance(hidden, x):
            return self.cell(x, hidden), None

        hidden, _ = jax.lax.scan(advance, jnp.zeros(8), series)
        return self.head(hidden)


def loss(model, series, labels):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(series), labels).mean()


@eqx.filter_jit
def train_step(model, state, series, labels):
    value, gradient = eqx.filter_value_and_grad(loss)(model, series, labels)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, value


model_key, data_key = jax.random.split(jax.random.key(0))
model, optimizer, result = Classifier(model_key), optax.adam(1e-2), []
state = optimizer.init(eqx.filter(model, eqx.is_array))
series = jax.random.normal(data_key, (6, 10, 2))
for _ in range(3):
    model, state, value = train_step(model, state, series, series[:, 0, 0] > 0)
    result.append(value)

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features in (4, 8):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(3)(x)


def loss(params, stats, images, labels, key):
    variables = {"params": params, "batch_stats": stats}
    logits, changed = net.apply(variables, images, True, rngs=key, mutable="batch_stats")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(), changed["batch_stats"]


@jax.jit
def train_step(params, stats, state, images, labels, key):
    (value, stats), gradient = jax.value_and_grad(loss, has_aux=True)(
        params, stats, images, labels, {"dropout": key}
    )
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), stats, state, value


net, optimizer = ConvNet(), optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))
data_key, init_key, dropout_key = jax.random.split(jax.random.key(0), 3)
images, labels = jax.random.normal(data_key, (12, 8, 8, 1)), jnp.arange(12) % 3
variables = jax.jit(net.init, static_argnums=2)(init_key, images, False)
params, stats, result = variables["params"], variables["batch_stats"], []
state = optimizer.init(params)
for step in range(4):
    key = jax.random.fold_in(dropout_key, step)
    params, stats, state, value = train_step(params, stats, state, images, labels, key)
    result.append(value)

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

mesh = jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(AxisType.Auto,))


def predict(params, x):
    return jnp.tanh(x @ params["hidden"]) @ params["out"]


@jax.shard_map(mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P())
def loss(params, x, y):
    error = predict(params, x) - y
    return jax.lax.pmean((error**2).mean(), "batch")


@jax.jit
def train_step(params, x, y):
    value, gradient = jax.value_and_grad(loss)(params, x, y)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient), value


hidden_key, out_key, data_key = jax.random.split(jax.random.key(0), 3)
params = {"hidden": jax.random.normal(hidden_key, (4, 8)), "out": jax.random.normal(out_key, (8,))}
x, result = jax.random.normal(data_key, (32, 4)), []
for _ in range(4):
    params, value = train_step(params, x, x[:, 0])
    result.append(value)

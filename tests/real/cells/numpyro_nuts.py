import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def regression(groups, x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("group", 3):
        offsets = numpyro.sample("offsets", dist.Normal(0, 1))
    mean = offsets[groups] + slope * x
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


data_key, chain_key = jax.random.split(jax.random.key(0))
groups, x = jnp.arange(12) % 3, jnp.linspace(-1, 1, 12)
y = 2 * x + groups + 0.3 * jax.random.normal(data_key, (12,))
mcmc = MCMC(NUTS(regression), num_warmup=30, num_samples=30, progress_bar=False)
mcmc.run(chain_key, groups, x, y)
result = mcmc.get_samples()

"""A `shard_map` that is staged anew for one device computes what the mesh does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinspect.jaxpr import jaxprs
from jaxinspect.jaxpr.bodies import walk
from jaxinspect.transforms.single_device import shard_map_to_vmap

BODIES = {
    "call": lambda x: jnp.where(x > 1, x, lax.psum(x, "i")),
    "cond": lambda x: lax.cond(x[0] > 1, jnp.sin, jnp.cos, x),
    "reversed scan": lambda x: lax.scan(lambda c, y: (c * y, c), x[0], x, reverse=True)[1],
    "while of uneven length": lambda x: lax.while_loop(lambda y: y[0] < 9, lambda y: y * 2, x),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_results_are_the_same(name, mesh, x):
    mapped = jax.jit(
        jax.shard_map(BODIES[name], mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    )
    plain = shard_map_to_vmap(jax.make_jaxpr(mapped)(x))
    assert "shard_map" not in {path[-1].primitive.name for path in walk(plain)}
    np.testing.assert_allclose(jaxprs.evaluate(plain, [x])[0], mapped(x), 1e-6)

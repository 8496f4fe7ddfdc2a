"""JAX's arrays, keys, devices and options."""

from .. import _jax as _jax

"""The patches on JAX, and the events that they send."""

from .. import _jax as _jax

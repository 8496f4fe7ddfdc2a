"""The patches on JAX, and the events that they send."""

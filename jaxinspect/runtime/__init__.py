"""JAX's arrays, keys, devices and options."""

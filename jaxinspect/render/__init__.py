"""Pictures and text from the plain model. Nothing here imports JAX."""

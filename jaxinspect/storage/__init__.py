"""The file format, as docs/format.md describes it. Nothing here imports JAX."""

"""Aligns two graphs, and says how they differ. It imports no JAX."""

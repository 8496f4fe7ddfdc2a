"""Builds a `Graph` from a jaxpr: its call tree, forward and backward pairs, and residuals."""

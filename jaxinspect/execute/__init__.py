"""Runs recorded programs again: replay, values, stepping, timing and sweeps."""

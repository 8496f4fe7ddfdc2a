"""Reaching any step of a recording again, from its checkpoints."""

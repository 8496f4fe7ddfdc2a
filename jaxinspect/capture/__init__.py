"""Checkpoints of a program's state, and the log of what ran between them."""

"""Turns the events of the hooks into the plain model."""

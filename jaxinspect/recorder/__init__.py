"""Turns the events of `compat` into the plain model."""

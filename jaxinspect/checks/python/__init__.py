"""Reads the user's source and variables, without running any of the user's code."""

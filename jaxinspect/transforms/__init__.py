"""Staged functions, and their adjoints, tangents and decompositions."""

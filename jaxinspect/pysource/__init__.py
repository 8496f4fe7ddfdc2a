"""The user's Python: frames, functions, lines and pytrees."""

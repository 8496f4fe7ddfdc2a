"""Wrappers for other libraries. `patches` imports each once the user has imported its library."""

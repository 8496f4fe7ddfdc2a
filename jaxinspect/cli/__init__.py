"""The command line. Nothing here imports JAX or NumPy before a recorded script does."""

"""Python source from a staged function: `source()` and `export()`."""

"""Tools for code that leaves the trace: subcalls, host callbacks and trace-scoped caches."""

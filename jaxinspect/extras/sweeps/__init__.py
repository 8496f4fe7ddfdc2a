"""Many tasks, each under its own recorder: in this process, or on Ray."""

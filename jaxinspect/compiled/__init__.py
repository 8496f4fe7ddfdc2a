"""Times a recorded function, or a part of it, and puts the profiler's time on its graph."""

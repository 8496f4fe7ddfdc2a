"""The memory of a compiled program: its peak by line, and the changes that lower it."""

"""Evaluates recorded programs again: any value of a run, the debugger, and training steps."""

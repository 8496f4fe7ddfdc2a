"""Notes on where a program loses time. No guard fails on them: see `model.findings.TIMED_KINDS`."""

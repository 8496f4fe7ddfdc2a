"""A task's recording, once the arrays and programs behind it have been let go."""

import warnings

from ...model import Finding
from ...recording import Recording


class TaskRecording(Recording):
    def diagnose(self) -> list[Finding]:
        """Every finding, if the task was replayed as it ended. It cannot be replayed now."""
        if not self._log.is_diagnosed:
            warnings.warn(
                "This task has let go of its arrays, so these are only the findings that need no "
                "replay. Pass diagnose=True to sweep() for all of them.",
                stacklevel=2,
            )
        return self.findings

    def _require_programs(self, remedy: str) -> None:
        raise RuntimeError(
            "A finished task keeps a description of its programs, but no code or arrays. Run "
            "this one task under jaxinspect.record() to replay it, or read a trace's graph."
        )

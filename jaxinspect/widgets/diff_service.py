"""What the kernel does for the comparison of two cache entries."""

from collections.abc import Callable

from ..model.progress import Progress
from ..render.subject import Subject
from .catalog import Json

REQUESTS: dict[str, Callable[[Subject, Json, Progress], Json]] = {}


def data(subject: Subject) -> Json:
    return {}

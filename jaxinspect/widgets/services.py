"""The parts of the panel that bring data of their own, and ask the kernel for more."""

from collections.abc import Callable

from ..model.progress import Progress
from ..render.subject import Subject
from . import diff_service, run_service
from .catalog import Json

Handler = Callable[[Subject, Json, Progress], Json]

_SERVICES = (run_service, diff_service)
REQUESTS: dict[str, Handler] = {
    what: handler for service in _SERVICES for what, handler in service.REQUESTS.items()
}


def services_data(subject: Subject) -> Json:
    return {key: value for service in _SERVICES for key, value in service.data(subject).items()}

"""The parts of the panel that bring data of their own, and ask the kernel for more."""

from collections.abc import Callable

from ..model.progress import Progress
from ..render.subject import Subject
from . import (
    debug_service,
    diff_service,
    findings_service,
    history_service,
    run_service,
    values_service,
)
from .catalog import Json

Handler = Callable[[Subject, Json, Progress], Json]

_SERVICES = (
    findings_service,
    values_service,
    debug_service,
    run_service,
    diff_service,
    history_service,
)
REQUESTS: dict[str, Handler] = {
    what: handler for service in _SERVICES for what, handler in service.REQUESTS.items()
}


def services_data(subject: Subject) -> Json:
    data = {key: value for service in _SERVICES for key, value in service.data(subject).items()}
    return data | {"hasKernel": bool(subject.kernel or subject.debugger)}

"""How slow work reports its progress, and is cancelled."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Takes what is being done, and the fraction finished if known. It may raise to stop the work."""


class Cancelled(BaseException):
    """Raised by a `Progress` whose user has given up. Like an interrupt, it is no `Exception`."""


def silent(_doing: str, _fraction: float | None) -> None:
    """Progress that nobody watches."""

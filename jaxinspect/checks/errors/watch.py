"""The base of the checks that explain an exception."""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import ClassVar

from ...hooks import errors
from ...hooks.hub import Installer
from ...hooks.scopes import Scope
from ...model import Finding
from ..check import Check, Evidence
from .failure import Failure

Explanation = Callable[[], Finding]
"""It holds plain data only, and may build a graph."""
_MOST_KEPT = 64


class ErrorCheck(Check):
    """Explains an exception while its frames are whole, and learns later whether it was caught."""

    hooks: ClassVar[dict[str, Installer]] = {"exceptions": errors.install}

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._explained: dict[Hashable, Explanation | None] = {}
        self._fatal: Explanation | None = None
        self._earlier_error = id(getattr(sys, "last_value", None))
        self.has_failed = False
        """Whether the recording ended in an exception, of any kind."""

    def explain(self, failure: Failure, scope: Scope | None) -> Explanation | None:
        """`scope` is the innermost of the user's that the exception has left, if any."""
        raise NotImplementedError

    def on_scope_closed(self, scope: Scope, error: BaseException | None) -> None:
        if error is not None and self.traces.is_users(scope):
            self._see(error, scope)

    def on_raised(self, error: BaseException) -> None:
        self._see(error, None)

    def on_ended(self, error: BaseException | None) -> None:
        # A notebook has caught the cell's exception by now, and left it here.
        if error is None and id(last := getattr(sys, "last_value", None)) != self._earlier_error:
            error = last
        self.has_failed = error is not None
        for link in _causes(error):
            self._fatal = self._see(link, None, is_from_jax=False)
            if self._fatal:
                break

    def _see(
        self, error: BaseException, scope: Scope | None, is_from_jax: bool = True
    ) -> Explanation | None:
        failure = Failure(error, self.sites)
        # An exception that met neither JAX nor a trace is no error of tracing.
        may_be_mine = is_from_jax or self.kind != "trace-error" or failure.is_from_dispatcher
        if may_be_mine and failure.identity not in self._explained:
            if len(self._explained) >= _MOST_KEPT:
                del self._explained[next(iter(self._explained))]
            is_mine = failure.kind == self.kind
            self._explained[failure.identity] = self.explain(failure, scope) if is_mine else None
        return self._explained.get(failure.identity)

    def fatal(self) -> Finding | None:
        """What ended the recording, if that is of this kind."""
        return self._fatal() if self._fatal else None

    def caught(self) -> Iterator[Finding]:
        """A note for each exception of this kind that the program got past."""
        for explanation in list(self._explained.values()):
            if explanation and explanation is not self._fatal:
                finding = explanation()
                yield replace(finding, severity="note", title=f"Caught: {finding.title}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and those that it was raised in place of."""
    seen: list[BaseException] = []
    while error is not None and not any(error is x for x in seen):
        seen.append(error)
        yield error
        is_quoted = error.__context__ is not None and str(error.__context__) in str(error)
        error = error.__cause__ or (error.__context__ if is_quoted else None)

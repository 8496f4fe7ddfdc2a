"""Records each test, and saves the page of one that fails. Only `--jaxinspect-html` loads it."""

import hashlib
import re
from collections.abc import Generator
from pathlib import Path

import pytest

from .model.text import internal_error_text
from .recording import Recording, log_in, record

_RECORDING = pytest.StashKey[Recording]()
_SECTION = "jaxinspect"


class Pages:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise pytest.UsageError(
                f"--jaxinspect-html cannot use {folder}: {error.strerror}. Name a writable folder."
            ) from None
        self._folder = folder

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        with record() as item.stash[_RECORDING]:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Outermost, to see what xfail has decided.
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if recording := item.stash.get(_RECORDING, None):
            del item.stash[_RECORDING]
            if report.failed and not log_in(recording).is_empty:
                report.sections.append((_SECTION, self._save(recording, item.nodeid)))
        return report

    def _save(self, recording: Recording, test: str) -> str:
        # The digest tells apart tests whose names differ only in what a file name cannot hold.
        name = re.sub(r"[^\w.-]+", "-", test, flags=re.ASCII).strip("-.")[-120:]
        path = self._folder / f"{name}-{hashlib.sha256(ascii(test).encode()).hexdigest()[:6]}.html"
        try:
            recording.diagnose()
            path.write_text(recording.to_html(), encoding="utf-8")
        except OSError as error:  # The test's own failure is the one to report.
            return f"The page could not be saved. {type(error).__name__}: {error}"
        except Exception as error:
            return internal_error_text("making the page", error)
        return f"The page of this test is {path}"

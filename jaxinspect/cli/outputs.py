"""The options, files and report that `run` and `show` have in common."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

from ..model.findings import SEVERITIES, repeatable
from ..recording import Recording, load, rank_in, save_at, without_source
from ..storage import files
from ..storage.claims import Claim
from ..storage.ranks import path_for, unjoined_path
from .plain import recording_data
from .terminal import FOUND, RefusalError

_FOR_PAGES = ("graphlay", "pygments")


def add_arguments(parser: ArgumentParser, stream: str) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="save the recording")
    add("--html", metavar="FILE", help="write the panel as one page that works offline")
    add("--json", action="store_true", help=f"report as one line of JSON, on {stream}")
    add("--no-source", action="store_true", help="leave out source text and local paths")
    add("--arrays", action="store_true", help="save the kept runs' arguments and results too")
    add(
        "--fail-on",
        metavar="SEVERITY",
        choices=SEVERITIES,
        help=f"exit with 1 for a finding this grave, or graver: {', '.join(SEVERITIES)}",
    )


def loaded(path: str) -> Recording:
    try:
        return load(path)
    except OSError as error:
        raise RefusalError(f"cannot read {path}: {error.strerror or error}.") from None
    except ValueError as error:
        raise RefusalError(str(error)) from None


@dataclass(frozen=True)
class Destination:
    """A file that was found writable, and stays where it is if a script changes directory."""

    name: str
    path: str

    @contextmanager
    def writing(self) -> Iterator[str]:
        try:
            yield self.path
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise RefusalError(f"cannot write {self.name}: {reason}.") from None


def _destination(name: str | None, *others: str | None) -> Destination | None:
    """Check that a path is writable, and is none of `others`."""
    if name is None:
        return None
    found = Destination(name, os.path.join(os.getcwd(), name))
    if os.path.realpath(name) in [os.path.realpath(x) for x in others if x]:
        raise RefusalError(f"cannot write {name}: this command already uses it. Choose another.")
    with found.writing() as path:
        files.check_writable(path)
    return found


def page_destination(name: str | None, *others: str | None) -> Destination | None:
    """Check that a page can be drawn and written.

    A host with only JAX and NumPy can record and print, but not draw.
    """
    if name is not None and (missing := [x for x in _FOR_PAGES if not find_spec(x)]):
        raise RefusalError(
            f"cannot write {name} without more packages. Run `pip install {' '.join(missing)}`, "
            "or make the page from a saved recording on another machine."
        )
    return _destination(name, *others)


class Outputs:
    def __init__(self, options: Namespace, *inputs: str) -> None:
        if options.arrays and options.output is None:
            raise RefusalError("--arrays needs a file to save them in. Add -o FILE.")
        self._options = options
        self.file = _destination(options.output, *inputs)
        self.page = page_destination(options.html, options.output, *inputs)
        self.claim: Claim | None = None
        """Set by `run`, whose file other processes may have been given too."""

    def save(self, recording: Recording, *, may_read_arrays: bool = True) -> None:
        if self.file:
            arrays = self._options.arrays and may_read_arrays
            with self.file.writing() as path, self._place(path, recording) as own:
                save_at(recording, own, not self._options.no_source, arrays)

    def _place(self, path: str, recording: Recording) -> AbstractContextManager[str]:
        process = next(iter(recording.processes), None)
        return self.claim.saving(process) if self.claim else nullcontext(path)

    def own(self, wanted: Destination, recording: Recording) -> Destination:
        """Where this process writes it: under its rank, or aside if its recording is."""
        process = next(iter(recording.processes), None)
        if self.claim and self.claim.is_aside and process and process.has_failed_alone:
            return Destination(*(unjoined_path(x, process) for x in (wanted.name, wanted.path)))
        return Destination(*(path_for(x, rank_in(recording)) for x in (wanted.name, wanted.path)))

    def write_page(self, recording: Recording) -> None:
        if self.page:
            page = recording.to_html(source=not self._options.no_source)
            with self.own(self.page, recording).writing() as path:
                files.write(path, page.encode())

    def shown(self, recording: Recording) -> Recording:
        return without_source(recording) if self._options.no_source else recording

    def json(self, recording: Recording) -> str | None:
        return json.dumps(recording_data(self.shown(recording))) if self._options.json else None

    @property
    def is_guard(self) -> bool:
        return self._options.fail_on is not None

    def status(self, recording: Recording) -> int:
        limit, findings = self._options.fail_on, repeatable(recording.findings)
        return FOUND if limit and any(x.is_at_least(limit) for x in findings) else 0

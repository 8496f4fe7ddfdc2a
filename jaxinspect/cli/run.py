"""`jaxinspect run`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ..model import Trace
from ..model.text import internal_error_text
from ..packages import checked_packages
from ..recording import (
    Recording,
    diagnose_silently,
    log_in,
    measure_collectives,
    measure_memory,
)
from ..render import tables
from ..storage.claims import Claim
from . import exporting, launch, outputs
from .terminal import CANNOT, RefusalError, complain, say
from .watch import ScriptRecorder

SUMMARY = "run a script as Python would, and report what JAX did"
EXAMPLES = """\
  jaxinspect run train.py --steps 100
  jaxinspect run -o run.jir --html run.html train.py
  jaxinspect run --fail-on warning -m package.train --steps 3

The options come before the script. All that follows it is the script's own."""
_WITH_VALUE = ("-o", "--output", "--html", "--fail-on", "--packages", "--export")
_MOST_TRACES = 12
_Measure = Callable[[Recording], Sequence[tuple[Trace, object]]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    outputs.add_arguments(parser, "stderr")
    parser.add_argument(
        "--packages",
        action="append",
        metavar="NAMES",
        help="installed packages that count as your own code, separated by commas",
    )
    parser.add_argument(
        "--memory",
        action="store_true",
        help="compile each jitted function once more at the end, and report its peak memory",
    )
    parser.add_argument(
        "--collectives",
        action="store_true",
        help="likewise, and report what each passes between devices",
    )
    parser.add_argument(
        "--export",
        metavar="FOLDER",
        help="write the first failing step as a script and its arrays",
    )


def count_own(words: Sequence[str]) -> int:
    """How many of the words are options of `run` itself."""
    count = 0
    while count < len(words) and words[count].startswith("-"):
        if words[count] == "--" or words[count].startswith("-m"):
            break
        count += 1 + (words[count] in _WITH_VALUE)
    return count


def _target(words: Sequence[str]) -> Sequence[str]:
    match words:
        case [] | ["--"] | ["-m"]:
            raise RefusalError("name a script or -m MODULE, as in `jaxinspect run train.py`.")
        case ["--", *rest]:
            return rest
        case [first, *rest] if first.startswith("-m") and first != "-m":
            return ["-m", first[2:], *rest]
    return words


def main(options: Namespace) -> int:
    target = _target(options.target)
    wanted = outputs.Outputs(options, target[0])
    ending = _Ending(wanted, exporting.destination(options))
    start = launch.prepare(target)
    try:
        given = options.packages or ()
        packages = checked_packages([x for names in given for x in names.split(",")])
    except ValueError as refusal:
        raise RefusalError(f"--packages: {refusal}") from None
    claim = wanted.claim = Claim(wanted.file.path) if wanted.file else None
    watch = ScriptRecorder(claim, ending.save_meanwhile, ending.report, packages)
    watch.start()
    error = launch.execute(start)
    status = launch.status_of(error)
    if not watch.is_in_fork:
        watch.stop(error)
        if watch.fault:
            ending.problems.append("recording failed. Run `jaxinspect doctor`.")
            ending.tracebacks.append(internal_error_text("starting to record", watch.fault))
        ending.diagnose(watch.recording)
        if options.memory:
            ending.measure(watch.recording, "--memory", measure_memory)
        if options.collectives:
            ending.measure(watch.recording, "--collectives", measure_collectives)
        watch.signals.release()
        watch.finish()
        own_status = ending.report(watch.recording)
        if claim and not status:
            claim.remove_earlier_failures()
        status = status or own_status
    if isinstance(error, KeyboardInterrupt):
        raise error
    return status


class _Ending:
    """Writes the results once the script has ended.

    Whatever fails here, the rest is still written, and the script's own status stands.
    """

    def __init__(self, wanted: outputs.Outputs, folder: outputs.Destination | None) -> None:
        self._wanted, self._folder = wanted, folder
        self._exported: list[str] = []
        self._stderr = sys.stderr  # The script may replace it.
        self.problems: list[str] = []
        self.tracebacks: list[str] = []
        self.save_meanwhile = partial(wanted.save, may_read_arrays=False)

    def diagnose(self, recording: Recording) -> None:
        """Save the recording, then diagnose it.

        A replay can be long or run out of memory, so the file is written before it too.
        """
        with suppress(KeyboardInterrupt):
            with suppress(Exception):  # The last save reports it, if it fails too.
                self.save_meanwhile(recording)
            recording.diagnose(all_ranks=True)
            if self._wanted.is_guard:
                diagnose_silently(recording)
            if self._folder:
                self._succeeds(partial(self._export, self._folder), recording)

    def measure(self, recording: Recording, option: str, reports_of: _Measure) -> None:
        def compile_each(recording: Recording) -> None:
            if lost := [trace.name for trace, x in reports_of(recording) if x is None]:
                raise RefusalError(f"{option}: JAX no longer has the jaxpr of {', '.join(lost)}.")

        with suppress(KeyboardInterrupt):
            self._succeeds(compile_each, recording)

    def _export(self, folder: outputs.Destination, recording: Recording) -> None:
        own = self._wanted.own(folder, recording)
        self._exported += filter(None, [exporting.export_first_failure(recording, own)])

    def report(self, recording: Recording) -> int:
        wanted, written = self._wanted, [*self._exported]
        for file, write in ((wanted.file, wanted.save), (wanted.page, wanted.write_page)):
            if file and self._succeeds(write, recording):
                written.append(wanted.own(file, recording).name)
        with suppress(OSError, ValueError, RuntimeError):
            sys.stdout.flush()
        with suppress(OSError, ValueError, RuntimeError):  # The script may have closed it.
            for report in self.tracebacks:
                say(report, self._stderr)
            for problem in self.problems:
                complain(problem, self._stderr)
            text = wanted.json(recording) or _text(wanted.shown(recording), written)
            say(f"\n{text}", self._stderr)
        return CANNOT if self.problems else wanted.status(recording)

    def _succeeds(self, write: Callable[[Recording], None], recording: Recording) -> bool:
        try:
            write(recording)
        except RefusalError as refusal:
            self.problems.append(str(refusal))
            return False
        except Exception as error:
            self.problems.append(f"writing failed: {error!r}.")
            self.tracebacks.append(internal_error_text("writing", error))
            return False
        return True


def _text(recording: Recording, written: Sequence[str]) -> str:
    """The report for the terminal, with the findings last."""
    log, findings = log_in(recording), recording.findings
    if log.is_empty and not findings:
        parts = [tables.NO_JAX]
    else:
        outermost = [trace for trace in log.traces if trace.parent is None]
        parts = [f"jaxinspect: {tables.summary(log)}"]
        parts += [tables.traces_text(outermost)] if 0 < len(outermost) <= _MOST_TRACES else []
        parts += map(str, recording.memory_reports)
        parts += map(str, recording.collective_reports)
        parts.append(str(findings))
        parts += ["The checks that need a replay did not all run."] if not log.is_diagnosed else []
    return "\n\n".join(parts + ([f"Wrote {' and '.join(written)}."] if written else []))

"""`record()` and `load()`, and the `Recording` that they give. Only recording imports JAX."""

import numbers
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from ._version import __version__
from .compare.disagreements import later_job, unjoined
from .compare.merging import merged
from .model import CacheEntry, Callback, Finding, Graph, Log, Trace
from .model.collectives import ShardingReport
from .model.contents import Contents
from .model.findings import ranked
from .model.history import Curves
from .model.memory import AliveArrays, Memory
from .model.processes import Process, State
from .model.progress import silent
from .model.text import for_stdout, printable
from .model.timeline import HostTime
from .model.timings import Profile, Timing
from .packages import checked_packages
from .render import picture, tables
from .render.collectives import Collectives
from .render.progress import shown_progress
from .render.rows import Rows, findings_text
from .render.subject import Subject
from .render.timeline import Timeline
from .storage import files
from .storage.ranks import path_for, read_job
from .storage.redaction import redacted
from .widgets.showing import ShownAsPanel

if TYPE_CHECKING:
    from .history import History
    from .live import Live
    from .program import Program
    from .recorder.log_writer import Limits


class Recording(ShownAsPanel):
    """What JAX did inside a `with jaxinspect.record()` block, or a `%%jaxinspect` cell.

        with jaxinspect.record() as recording:
            train(model, data)
        print(recording.diagnose())

    It can be read while it is still recording. It prints as text, and in a notebook it displays as
    the panel. `record` and `load` make one.
    """

    def __init__(
        self, log: Log, limits: "Limits | None" = None, packages: tuple[str, ...] = ()
    ) -> None:
        self._packages = packages
        self._undo = ExitStack()
        self._log = log
        self._limits = limits
        self._is_loaded = limits is None
        self._live: Live | None = None
        self._began = 0.0
        self._describe: Callable[[], list[Process]] | None = None

    def __enter__(self) -> Self:
        limits, self._limits = self._limits, None
        if limits is None:
            raise RuntimeError("A recording is made once. Call jaxinspect.record() for another.")
        from .live import Live

        self._log.versions = _versions()
        with ExitStack() as undo:
            undo.enter_context(self._owning_packages())
            self._live = Live(self._log, limits)
            self._began = time.perf_counter()
            self._live.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._live and self._live.is_recording:
            with self._undo:
                self._live.stop(error)

    def _owning_packages(self) -> AbstractContextManager[None]:
        if not self._packages:
            return nullcontext()
        from .pysource.frames import counted_as_users

        return counted_as_users(self._packages)

    @property
    def findings(self) -> list[Finding]:
        """What is wrong, the gravest first. `diagnose` adds the findings that need a replay."""
        return self._findings(self._log.is_diagnosed)

    def _findings(self, is_final: bool) -> list[Finding]:
        found = self._live.findings() if self._live else self._log.findings
        return Rows(found, partial(findings_text, unchecked=self._log.unchecked, is_final=is_final))

    @property
    def unchecked(self) -> dict[str, int]:
        """In how many calls the checks left something out. Empty when they saw everything."""
        if self._live:
            self._live.findings()
        return dict(self._log.unchecked)

    def diagnose(self, *, all_ranks: bool = False) -> list[Finding]:
        """Replay what was kept, without its side effects, and return every finding.

        A loaded recording cannot replay, so call this before `save`. In a job of several processes,
        a call on their shared arrays is replayed only if every rank passes `all_ranks=True`.
        """
        if not self._log.is_diagnosed:
            self._require_programs("Call diagnose() before save(), or read the findings it has")
        if self._live:
            with shown_progress() as progress:
                if all_ranks and any(x.size > 1 for x in self.processes):
                    self._live.diagnose_together(progress)
                self._live.diagnose(progress, may_stop_early=True)
        return self._findings(is_final=True)

    def program(self, name: Trace | str, step: int | None = None) -> "Program":
        """One call of a recorded function, by its name or by one of its traces, as a `Program`.

            recording.program("train_step", step=1200).debug()

        `step` counts its calls from 0, or from the end if negative. The default is the call that a
        finding is about, else the last. That call's arguments are made again by a replay when they
        are first needed. They are the defaults of `debug`, `diagnose`, `time` and `profile`.
        """
        self._require_programs("Call program() where it was recorded, or read a trace's graph")
        from .program import recorded_program

        if self._live and step is None:
            self._live.findings()
        with self._owning_packages():
            return recorded_program(self._log, self._live, name, step)

    def history(self, name: Trace | str) -> "History":
        """The scalar results of a function at every step, and the sizes in its layers.

        recording.history("train_step").results["result[1]"]
        """
        from .history import history_of

        return history_of(self._log, self._live, name)

    def _require_programs(self, remedy: str) -> None:
        if self._is_loaded:
            raise RuntimeError(
                "This recording was loaded from a file or sent from another process, so it cannot "
                f"be replayed: it holds a description of the programs, but no code. {remedy}."
            )

    @property
    def traces(self) -> list[Trace]:
        """The traces of your functions, in the order that they began."""
        return Rows(self._log.traces, tables.traces_text)

    @property
    def cache_entries(self) -> list[CacheEntry]:
        """The entries that your functions made or hit in the trace, compile and callback caches."""
        if self._live:
            self._live.catch_up()
        return Rows(self._log.cache_entries, tables.caches_text)

    @property
    def callbacks(self) -> list[Callback]:
        """The host callbacks that were bound or called."""
        return Rows(self._log.callbacks, tables.callbacks_text)

    @property
    def timeline(self) -> Timeline | None:
        """Its wall time, split by kind of work and by your line.

            print(recording.timeline)

        None for a copy without source, and for a file in format 1.
        """
        if self._live:
            self._live.refresh_timeline()
        found = self._log.sections.get(HostTime)
        return Timeline(found[0]) if found else None

    @property
    def timings(self) -> list[Timing]:
        """The timings that were taken of its programs."""
        return list(self._log.timings)

    @property
    def profiles(self) -> list[Profile]:
        """The profiles that were taken of its programs."""
        return list(self._log.profiles)

    @property
    def memory_reports(self) -> list[Memory]:
        """What `memory()` has returned for its programs."""
        return list(self._log.sections.get(Memory, ()))

    @property
    def collective_reports(self) -> list[Collectives]:
        """What `collectives()` has returned for its programs, and what `diagnose` compiled."""
        return [*map(Collectives, self._log.sections.get(ShardingReport, ()))]

    @property
    def alive_arrays(self) -> AliveArrays | None:
        """The arrays that stayed alive between calls, and their growth. None after few calls."""
        found = self._live.alive() if self._live else self._log.sections.get(AliveArrays, [])
        return found[0] if found else None

    @property
    def arrays(self) -> list[Contents]:
        """The `inputs` and `outputs` of each kept run, as NumPy arrays by pytree path."""
        if self._live is None:
            return list(self._log.contents)
        from .execute.contents import contents_of

        return contents_of(self._live.runs)

    @property
    def internal_traces(self) -> list[Trace]:
        """The traces of `jnp` functions, and of the inner workings of libraries."""
        return Rows(self._log.internal_traces, tables.traces_text)

    @property
    def internal_cache_entries(self) -> list[CacheEntry]:
        """The cache entries of `jnp` functions, and of the inner workings of libraries."""
        if self._live:
            self._live.catch_up()
        return Rows(self._log.internal_cache_entries, tables.caches_text)

    @property
    def processes(self) -> list[Process]:
        """Where each rank of a job stood. Empty for a lone process that has ended well."""
        found = self._log.processes
        if self._describe:
            found = self._describe()
        elif self._live:
            own = self._live.process()
            found = [own] if own.size > 1 or own.state != "ended" else []
        return Rows(found, tables.processes_text)

    @property
    def dropped(self) -> dict[str, int]:
        """How much of each kind went unrecorded past a limit. Empty when nothing did."""
        return dict(self._log.dropped)

    @property
    def versions(self) -> dict[str, str]:
        """The versions of `jax`, `jaxlib`, `jaxinspect` and `python` that it was recorded with."""
        return dict(self._log.versions)

    def save(self, path: files.FilePath, *, source: bool = True, arrays: bool = False) -> None:
        """Write a file that `jaxinspect.load` opens anywhere. It appears whole or not at all.

        `source=False` leaves out source text and local paths. `arrays=True` adds `self.arrays`.
        In a job of several processes, rank 1 writes `run.rank1.jir` for `run.jir`, and so on.
        """
        save_at(self, path_for(path, rank_in(self)), source, arrays)

    def __reduce__(self) -> tuple[Callable[[bytes], "Recording"], tuple[Any, ...]]:
        return _from_bytes, (files.to_bytes(self._portable(arrays=self._is_loaded)),)

    def _portable(self, source: bool = True, arrays: bool = False) -> Log:
        contents = self.arrays if arrays else []
        log = replace(self._log, findings=list(self.findings), contents=contents)
        log.processes = list(self.processes)
        if self._live and source:
            log.sections = self._sections()
        if self._live and self._live.is_recording:
            log.seconds = time.perf_counter() - self._began
        return log if source else redacted(log)

    def _sections(self) -> dict[type, list[Any]]:
        """A live recording reads its curves from its calls, and only when they are wanted."""
        return self._log.sections | (
            {Curves: self._live.curves(), AliveArrays: self._live.alive()} if self._live else {}
        )

    def to_html(self, *, source: bool = True) -> str:
        """The panel as one self-contained page. `source=False` is as for `save`."""
        from .widgets.page import page_html

        shown = self if source else without_source(self)
        subject = replace(shown._subject(), kernel=None)
        return page_html(replace(subject, log=replace(subject.log, sections=shown._sections())))

    def to_svg(self, trace: Trace | str | None = None, *, inside: str | None = None) -> str:
        """The picture of a trace, by default the main one. `inside` names a box to open."""
        return picture.to_svg(graph_in(self._log, trace), inside)

    def to_dot(self, trace: Trace | str | None = None, *, inside: str | None = None) -> str:
        """The same picture as `to_svg`, as Graphviz source."""
        return picture.to_dot(graph_in(self._log, trace), inside)

    def _subject(self) -> Subject:
        log, text = self._log, str(self)
        return Subject(log, text, tables.summary(log), tables.main_trace(log), kernel=self._live)

    def _saved_processes(self) -> list[Process]:
        return Rows(self._log.processes, tables.processes_text)

    @for_stdout
    def __str__(self) -> str:
        lists = (
            self.findings,
            self._saved_processes(),
            self.traces,
            self.cache_entries,
            self.callbacks,
        )
        main = tables.main_trace(self._log)
        parts = [tables.summary(self._log), *(str(rows) for rows in lists if rows)]
        if self._log.unchecked and not lists[0]:
            parts.insert(1, str(lists[0]))
        parts += [picture.outline(main.graph)] if main and main.graph else []
        return "\n".join(map(printable, "\n\n".join(parts).split("\n")))

    def __repr__(self) -> str:
        is_empty = not self.findings and self._log.is_empty  # The summary counts the findings.
        summary = "empty" if is_empty else tables.summary(self._log, is_brief=True)
        return printable(f"<Recording: {summary}>")


def record(
    *,
    max_traces: int = 10_000,
    max_equations: int = 500_000,
    max_bytes: int = 256 * 2**20,
    max_disk_bytes: int = 16 * 2**30,
    packages: Iterable[str] = (),
) -> Recording:
    """Record what JAX does inside a `with` block, without changing any of it.

        with jaxinspect.record() as recording:
            train(model, data)
        print(recording.cache_entries)

    An exception passes through, and the recording holds what happened up to it. Past `max_traces`
    traces, cache entries or callbacks, or `max_equations` equations in all, the program runs on and
    the rest is counted in `recording.dropped`. The recording keeps at most `max_bytes` alive in
    memory. Checkpoints and inputs that do not fit go to a temporary file of up to `max_disk_bytes`.
    The installed `packages` that you name count as your own code.
    """
    from .pysource.sites import at_user
    from .recorder.log_writer import Limits

    limits = {"max_traces": max_traces, "max_equations": max_equations, "max_bytes": max_bytes}
    limits["max_disk_bytes"] = max_disk_bytes
    for name, limit in limits.items():
        if isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or limit < 0:
            raise ValueError(f"{at_user()}{name} is {limit!r:.80}. Pass a whole number, 0 or more.")
    try:
        names = checked_packages(packages)
    except ValueError as error:
        raise ValueError(f"{at_user()}{error}") from None
    return Recording(Log(), Limits(max_traces, max_equations, max_bytes, max_disk_bytes), names)


def load(path: files.FilePath) -> Recording:
    """Open a file that `Recording.save` or `jaxinspect run -o` wrote.

        print(jaxinspect.load("run.jir").findings)

    It opens the files of every earlier release. It runs no code from the file, and needs neither
    JAX nor the source files. A file that is no readable recording raises a `ValueError` that names
    the cause, and one that cannot be opened an `OSError`. The files of a job's ranks open as one.
    """
    job = read_job(path)
    log = job.logs[0] if job.is_one_file else merged(job.logs, job.left_out)
    log.findings += [later_job(job.left_out)] if job.is_one_file and job.left_out else []
    if job.unjoined:
        log.findings = ranked([*unjoined(job.unjoined, log.processes), *log.findings])
    return Recording(log)


def _from_bytes(data: bytes) -> Recording:
    """Pickles refer to this function by its module and name, so both are for good."""
    return Recording(files.from_bytes(data))


def _versions() -> dict[str, str]:
    packages = {name: sys.modules[name].__version__ for name in ("jax", "jaxlib")}
    return packages | {"jaxinspect": __version__, "python": sys.version.split()[0]}


# For the other fronts. As methods, these would be public.


def log_in(recording: Recording) -> Log:
    return recording._log


def of_exception(error: BaseException) -> Recording:
    """A recording of nothing, whose findings explain an exception from its traceback."""
    from .live import explain_afterwards

    return Recording(Log(findings=explain_afterwards(error), is_diagnosed=True))


def rank_in(recording: Recording) -> int:
    """That of this process, for a recording that it made."""
    return recording._live.rank if recording._live else 0


def idle_s_in(recording: Recording) -> float:
    """For at least how long this process has made no call."""
    return recording._live.idle_s() if recording._live else 0.0


def process_in(recording: Recording, state: State) -> Process | None:
    """Where this process stands. None if the recording has not begun."""
    return recording._live.process(state) if recording._live else None


def describe_with(recording: Recording, describe: Callable[[], list[Process]]) -> None:
    """Have its saves say of this process what only the one who launched the script knows."""
    recording._describe = describe


def save_at(recording: Recording, path: files.FilePath, source: bool, arrays: bool) -> None:
    """At this very path, whatever the rank."""
    files.write(path, files.to_bytes(recording._portable(source, arrays)))


def histories_in(recording: Recording) -> list[Curves]:
    return recording._sections().get(Curves, [])


def without_source(recording: Recording) -> Recording:
    return Recording(recording._portable(source=False))


def measure_memory(recording: Recording) -> list[tuple[Trace, Memory | None]]:
    """Compile each of its jitted functions. None stands for one that JAX no longer has."""
    return recording._live.memory_reports() if recording._live else []


def measure_collectives(recording: Recording) -> list[tuple[Trace, ShardingReport | None]]:
    """As `measure_memory`, for the functions that are on several devices."""
    return recording._live.sharding_reports() if recording._live else []


def diagnose_silently(recording: Recording) -> list[Finding]:
    """With no progress bar and no limit on time, so that a verdict is the same on any machine."""
    return recording._live.diagnose(silent) if recording._live else recording.findings


def graph_in(log: Log, wanted: Trace | str | None = None) -> Graph:
    """That of a trace, of the first trace with a name, or of the main trace."""
    drawn = [trace for trace in log.traces if trace.has_graph]
    if isinstance(wanted, str):
        trace = next((x for x in drawn if x.name == wanted), None)
    else:
        trace = wanted or tables.main_trace(log)
    if isinstance(trace, Trace) and trace.graph:
        return trace.graph
    names = ", ".join(dict.fromkeys(repr(trace.name) for trace in drawn))
    remedy = f"Choose among {names}." if names else "Record a call of jit, grad or the like."
    raise ValueError(f"This recording has no graph{f' for {wanted!r}' if wanted else ''}. {remedy}")

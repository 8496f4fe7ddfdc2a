"""What the user should know about the checkpoints, and about the replays made from them."""

from collections.abc import Iterator

from ..execute.runs import Runs
from ..model import Finding

KIND = "replay"


def replay_notes(runs: Runs) -> Iterator[Finding]:
    if problem := runs.journal.log.store.disk_problem:
        yield Finding(
            KIND,
            "note",
            None,
            "The disk has no room for checkpoints",
            f"Checkpoints could not all be written to the temporary folder: {problem}. Your "
            "program was not affected, but some of its steps may be out of reach of a replay.",
            "Set the environment variable TMPDIR to a folder with room, before Python starts.",
        )
    for entry, _ in [*runs.differences.values()][:1]:
        yield Finding(
            KIND,
            "note",
            entry.location,
            "A replay differs from the run",
            runs.caveat(),
            "The step may not be deterministic, as on a GPU without "
            "XLA_FLAGS=--xla_gpu_deterministic_ops=true, or one of its NumPy arguments was "
            "changed while it ran.",
            trace=entry.trace,
            step=entry.number,
        )

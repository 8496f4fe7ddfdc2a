"""`jaxinspect run --export`."""

import os
from argparse import Namespace
from pathlib import Path

from ..model.findings import SEVERITIES
from ..recording import Recording
from .outputs import Destination
from .terminal import RefusalError


def destination(options: Namespace) -> Destination | None:
    """Check the folder before the script starts, so that a bad one is not refused hours later."""
    if (name := options.export) is None:
        return None
    if options.no_source:
        raise RefusalError("--export writes your source lines and arrays. Leave out --no-source.")
    folder = Path.cwd() / name
    nearest = next(x for x in (folder, *folder.parents) if x.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise RefusalError(
            f"cannot export to {name}: {nearest} is no folder that you can write to."
        )
    if nearest == folder and any(folder.iterdir()):
        raise RefusalError(f"cannot export to {name}: it is not empty. Choose another folder.")
    return Destination(name, str(folder))


def export_first_failure(recording: Recording, folder: Destination) -> str | None:
    """Export the first step with an error or a warning, if any, and say what was written."""
    failures = [x for x in recording.findings if x.is_at_least("warning") and x.step is not None]
    # The step at which a divergence begins is still healthy, so the NaN that follows comes first.
    order = lambda x: (x.kind == "divergence", SEVERITIES.index(x.severity), x.step)  # noqa: E731
    first = min(failures, key=order, default=None)
    if first is None or first.trace is None:
        return None
    try:
        program = recording.program(first.trace, first.step)
        if first.trace.kind == "grad":  # Outside jit, that is only its forward function.
            program = program.adjoint(with_result=True)
        program.export(folder.path)
    except (OSError, RuntimeError, ValueError) as error:
        raise RefusalError(f"cannot export to {folder.name}: {error}") from None
    return f"step {first.step:,} of `{first.trace.name}` to {folder.name}"

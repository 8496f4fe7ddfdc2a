"""The figures of `timing.py`, on a GPU."""

import sys
from collections.abc import Iterator

from harness import Figure
from timing import figures_on

from jaxinspect.runtime.devices import local_devices


def figures() -> Iterator[Figure]:
    gpus = [device for device in local_devices() if device.platform == "gpu"]
    if gpus:
        yield from figures_on(gpus[0])
    else:
        print("The GPU benchmark was skipped: JAX sees no GPU.", file=sys.stderr)

"""`python benchmarks/run.py [NAME ...]` exits with 1 if a figure is over its limit."""

import importlib
import os
import platform
import sys
from pathlib import Path

import jax

SUITES = [
    x.stem for x in sorted(Path(__file__).parent.glob("*.py")) if x.stem not in ("harness", "run")
]


def main(names: list[str]) -> int:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose among {', '.join(SUITES)}.")
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {machine}\n")
    print("| Work | Measured | Limit |\n|---|---|---|")
    over = 0
    for name in names or SUITES:
        for figure in importlib.import_module(name).figures():
            over += figure.is_over
            print(figure, flush=True)
    return int(over > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

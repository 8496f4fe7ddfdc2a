"""`jaxinspect doctor`."""

import json
import platform
import shutil
import subprocess
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Literal

from .._version import __version__
from ..recording import record
from .terminal import FOUND, say

SUMMARY = "check this installation, and say how to fix what is missing"
EXAMPLES = """\
  jaxinspect doctor
  jaxinspect doctor --json"""

_PACKAGES = {
    "anywidget": ("the live panel", "anywidget"),
    "ipython": ("%%jaxinspect", "ipython"),
    "pygments": ("pages and the panel", "pygments"),
    "rich": ("progress bars in a terminal", "rich"),
    "graphviz": ("pictures", "graphviz"),
    "graphlay": ("pictures", "graphlay"),
    "jupyterlab": ("notebooks in JupyterLab", "'jaxinspect[lab]'"),
    "ray": ("sweeps on Ray", "'jaxinspect[ray]'"),
    "optax": ("jaxinspect.train", "'jaxinspect[train]'"),
}
_UPGRADE = "pip install --upgrade jaxinspect, or use a JAX that it supports."
# As text, since functions inside jaxinspect do not count as the user's.
_TRIAL = """
import jax, numpy as np

@jax.jit
def step(x):
    return jax.pure_callback(np.sin, x, jax.grad(lambda x: (x * x).sum())(x))

for _ in range(3):
    step(np.ones(2, "float32")).block_until_ready()

@jax.jit
def grow(x):
    return x + 1

shrink = jax.jit(lambda x: (x - 1, jax.numpy.log(x)), donate_argnums=0)
x = grow(np.float32(0.5))
grow(np.ones(3, "float32"))
for _ in range(4):
    x, _ = shrink(x)
"""


@dataclass(frozen=True)
class _Row:
    """What is `absent` costs one feature. What is `broken` spoils recordings."""

    state: Literal["ok", "absent", "broken"]
    name: str
    detail: str = ""
    fix: str = ""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as one line of JSON")


def main(options: Namespace) -> int:
    install = "install JAX for this machine: see https://docs.jax.dev/en/latest/installation.html"
    sections = {
        "Versions": _rows(_versions, "JAX", install),
        "Devices": _rows(_devices, "JAX's backend", f"set JAX_PLATFORMS=cpu, or {install}"),
        "Hooks": _rows(_private_names, "hooks", _UPGRADE),
        "A trial recording": _rows(_trial, "recording", "mend the above, or report this."),
        "Drawing and extras": [_dot(), *_packages()],
    }
    if options.json:
        checks = [{"section": title, **asdict(x)} for title, rows in sections.items() for x in rows]
        say(json.dumps({"checks": checks}), sys.stdout)
    else:
        texts = ("\n".join([title, *map(_text, rows)]) for title, rows in sections.items())
        say("\n\n".join(texts), sys.stdout)
    return FOUND if any(x.state == "broken" for rows in sections.values() for x in rows) else 0


def _text(row: _Row) -> str:
    line = f"  {row.state:<7} {row.name:<14} {row.detail}".rstrip()
    return line + (f"\n{'':10}Fix: {row.fix}" if row.fix else "")


def _rows(look: Callable[[], Iterator[_Row]], name: str, fix: str) -> list[_Row]:
    rows: list[_Row] = []
    try:
        rows.extend(look())
    except Exception as error:
        rows.append(_Row("broken", name, f"{type(error).__name__}: {error}".split("\n")[0], fix))
    return rows


def _versions() -> Iterator[_Row]:
    yield _Row("ok", "jaxinspect", __version__)
    yield _Row("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    for name in ("numpy", "jaxlib", "jax"):
        yield _Row("ok", name, __import__(name).__version__)


def _devices() -> Iterator[_Row]:
    import jax

    for device in jax.devices():
        yield _Row("ok", f"{device.platform}:{device.id}", device.device_kind)
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        detail = "this machine has NVIDIA's driver, but JAX uses no GPU"
        yield _Row("absent", "gpu", detail, "pip install 'jax[cuda12]', and unset JAX_PLATFORMS.")


def _private_names() -> Iterator[_Row]:
    """Look for each of JAX's private names that jaxinspect uses, and try each patch."""
    from .._jax import Feature, UnsupportedJaxError, lookup
    from ..hooks import patches

    def lacking(name: str, missing: list[str]) -> _Row:
        return _Row("broken", name, f"JAX lacks {', '.join(missing)}", _UPGRADE)

    for feature in Feature:
        name = "the essentials" if feature is Feature.ESSENTIAL else feature.value
        try:
            lookup.require(feature)
            if feature in patches.PATCHES:
                with ExitStack() as undo:
                    patches.install(feature, undo)
        except UnsupportedJaxError as error:
            yield lacking(name, error.names)
        else:
            yield _Row("ok", name)
    missing, name = lookup.missing_functions(), "functions recognised by name"
    yield lacking(name, missing) if missing else _Row("ok", name)


def _trial() -> Iterator[_Row]:
    """Record a small program, since a hook can be installed and yet never be called."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        with record() as recording:
            exec(compile(_TRIAL, "trial.py", "exec"), {"__name__": "trial"})
        findings = recording.diagnose()
    for message in (str(x.message) for x in caught if str(x.message).startswith("jaxinspect")):
        yield _Row("broken", "a warning", message.splitlines()[-1], _UPGRADE)
    graph = next((trace.graph for trace in recording.traces), None)
    compiles = [x for x in recording.cache_entries if x.cache == "compile"]
    seen = {
        "a trace and its gradient": graph and any(x.primal is not None for x in graph.nodes),
        "a compile and its hits": [x.hits for x in compiles] == [2, 0, 0, 3],
        "the reason for a recompile": any(x.miss_reason for x in compiles),
        "a callback's calls": [x.calls for x in recording.callbacks] == [3],
        "a NaN in a donated step": [(x.step, x.phase) for x in findings] == [(2, "forward")],
    }
    for name, is_seen in seen.items():
        yield _Row("ok", name) if is_seen else _Row("broken", name, "went unseen", _UPGRADE)


def _dot() -> _Row:
    try:
        done = subprocess.run(["dot", "-V"], capture_output=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        detail = "`dot` does not run, so a simpler engine lays out the pictures"
        return _Row("absent", "Graphviz", detail, "apt install graphviz, or brew install graphviz.")
    return _Row("ok", "Graphviz", done.stderr.decode(errors="replace").strip())


def _packages() -> Iterator[_Row]:
    for name, (use, requirement) in _PACKAGES.items():
        try:
            yield _Row("ok", name, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield _Row("absent", name, f"needed for {use}", f"pip install {requirement}")

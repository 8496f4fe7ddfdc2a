"""Checks the names of the installed packages that are to count as the user's own."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

_NEVER = ("jax", "jaxlib", "jaxinspect")


def checked_packages(packages: Iterable[str] | str) -> tuple[str, ...]:
    """It imports none of them. A `ValueError` names one that is not installed."""
    if not isinstance(packages, Iterable):
        raise ValueError(f"packages is {packages!r:.80}. Pass names, as in packages=['mylab'].")
    names = (packages,) if isinstance(packages, str) else tuple(packages)
    for name in names:
        if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
            raise ValueError(
                f"{name!r:.80} is no package name. Pass the name that you import, as a string."
            )
        if name.partition(".")[0] in _NEVER:
            raise ValueError(f"{name!r} cannot count as your own code. Leave it out of packages.")
        if not _is_installed(name):
            raise ValueError(
                f"No package {name!r} is installed. Pass the name that you import, which may "
                "differ from the name that pip installs."
            )
    return names


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return True
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)  # For a dotted name, it would import the parents.
    if spec is None or not rest:
        return spec is not None
    paths = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    return any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)

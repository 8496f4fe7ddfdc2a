"""The top level of the module: its imports, constants and helpers, and the names they take."""

import builtins
from typing import Any

from .helpers import HELPERS, NEEDS
from .import_paths import home_of
from .keeping import keep
from .text import comment, identifier, unused

MODULES = frozenset({"jax", "jnp", "lax", "np", "base64"})
UNSHADOWED = MODULES | {"print", "breakpoint", "range", "reversed", "complex", "frozenset"}
"""The names that no variable may take, since the module or the user's additions need them."""
RESERVED = frozenset({*UNSHADOWED, *HELPERS, "main", "kept", "keywords", "i", "state"})


class Namespace:
    def __init__(self) -> None:
        self.taken = {*RESERVED, *dir(builtins), "re", "zlib", "no_derivative_jvp"}
        self.rule_names: dict[Any, str] = {}
        """The name of each function that has a custom rule, by what it and its rule compute."""
        self.imports: set[str] = set()
        self.helpers: set[str] = set()
        self.definitions: list[str] = []
        self.equations: dict[Any, Any] = {}
        """The equations that are kept as objects, by a key that equal ones share."""
        self._defined: dict[str, str] = {}
        self._imported: dict[tuple[str, str], str] = {}

    def claim(self, hint: str) -> str:
        name = unused(identifier(hint, "function"), self.taken)
        self.taken.add(name)
        return name

    def helper(self, name: str) -> str:
        self.helpers.add(name)
        for needed in NEEDS.get(name, ()):
            if needed in HELPERS:
                self.helper(needed)
            else:
                self.imports.add(needed)
        return name

    def define(self, hint: str, code: str, remark: str = "") -> str:
        """The name of a global that holds what `code` gives."""
        if code not in self._defined:
            name = self._defined[code] = self.claim(hint)
            self.definitions.append(f"{name} = {code}" + (f"  {comment(remark)}" if remark else ""))
        return self._defined[code]

    def keep(self, hint: str, value: Any, remark: str, identity: Any = None) -> str:
        """The name of a global that holds an object which has no text."""
        self.imports.add("from jaxinspect import kept")
        token = keep(value, value if identity is None else identity)
        return self.define(hint, f"kept({token!r})", remark)

    def imported(self, value: Any) -> str | None:
        """Code for an object that one of JAX's modules has a name for."""
        home = home_of(value)
        if home and home not in self._imported:
            self._imported[home] = self._import(*home)
        return self._imported[home] if home else None

    def _import(self, module: str, name: str) -> str:
        if module.startswith("jax.lax"):
            return f"{module.removeprefix('jax.')}.{name}"
        if module == "jax.sharding":
            return f"{module}.{name}"
        alias = self.claim(name)
        self.imports.add(f"from {module} import {name}" + f" as {alias}" * (alias != name))
        return alias

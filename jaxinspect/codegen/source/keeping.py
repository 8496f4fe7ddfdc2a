"""Objects that cannot be written as text, kept for the modules that refer to them."""

import uuid
from typing import Any

from ...pysource.sites import at_user

_OBJECTS: dict[str, Any] = {}
_TOKENS: dict[int, str] = {}


def keep(value: Any, identity: Any) -> str:
    """Register `value`, and return its token. The same `identity` gives the same token."""
    token = _TOKENS.get(id(identity))
    if token is None:
        token = _TOKENS[id(identity)] = uuid.uuid4().hex[:12]
        _OBJECTS[token] = value, identity
    return token


def kept(token: str) -> Any:
    """An object that `Program.source()` could not write as text, such as a host callback.

    Generated modules call this. In any process but the one that wrote them it raises a
    `LookupError`: replace the call with the object itself.
    """
    if token not in _OBJECTS:
        raise LookupError(
            f"{at_user()}kept({token!r}) is an object of the Python process that wrote this "
            "module. Call source() again in this process, or put the object here yourself."
        )
    return _OBJECTS[token][0]

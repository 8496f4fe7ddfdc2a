"""What a file may ask of its reader, and the error for one that cannot be read.

A limit may be raised, but never lowered: files that earlier releases wrote must still open.
"""

TEXT_BYTES = 256 * 2**20
ARRAY_BYTES = 4 * 2**30
EXPANSION = 100
"""How many times its own size a file may unpack to, beyond `FREE_BYTES`."""
FREE_BYTES = 4 * 2**20
CONTAINERS = 10_000_000
"""JSON arrays and objects, which take twenty times more memory than text."""
JSON_DEPTH = 16
DEPTH = 250
"""Of traces within traces, and of jaxprs within jaxprs."""
CALL_DEPTH = 800
"""Of the Python calls and named scopes around one equation."""
MAGNITUDE = 10**100
RANKS = 1_000_000
LINES = 10_000_000


class UnreadableError(ValueError):
    """A file cannot be read. The message completes a sentence that begins with its name."""


def damaged(detail: str) -> UnreadableError:
    return UnreadableError(f"is damaged: {detail}. Copy or record it again.")


def past_limit(detail: str) -> UnreadableError:
    return UnreadableError(f"is past a limit of the format: {detail}.")

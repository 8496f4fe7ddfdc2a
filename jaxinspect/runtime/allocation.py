"""Reads the error that a device gives when it has no memory left."""

import re

import jax

XLA_STATUS = re.compile(r"[A-Z]+(_[A-Z]+)*: ")
_EXHAUSTED = re.compile(
    r"^RESOURCE_EXHAUSTED|[Oo]ut of memory (allocating|while trying)|OUT_OF_MEMORY"
)
_AMOUNT = re.compile(
    r"(?:allocat\w+|reserve|request for|Used) (\d+(?:\.\d+)?) ?(bytes|B|[KMGTP](?:iB)?)\b"
)


def is_out_of_memory(error: BaseException) -> bool:
    """JAX's C++ dispatcher raises XLA's errors as a `ValueError` that starts with their status."""
    first = str(error).lstrip().partition("\n")[0]
    is_xlas = isinstance(error, jax.errors.JaxRuntimeError) or bool(XLA_STATUS.match(first))
    return is_xlas and "callback" not in first.lower() and bool(_EXHAUSTED.search(first))


def requested_bytes(text: str) -> int | None:
    """The size of the request that failed. A CPU gives bytes, a GPU `14.38GiB`, a TPU `14.38G`."""
    found = _AMOUNT.search(text)
    return round(float(found[1]) * 1024 ** "BKMGTP".index(found[2][0].upper())) if found else None

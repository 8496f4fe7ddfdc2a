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
OUTSIDE_THE_POOL = (
    "The GPU has no memory left outside the pool that JAX keeps for arrays, and needs some there "
    "to load kernels."
)
SHARE_THE_GPU = (
    "Look in `nvidia-smi` for other processes, such as another notebook's kernel, and end those "
    "that you do not need. To share a GPU, start each with XLA_PYTHON_CLIENT_PREALLOCATE=false."
)
MAKE_ROOM = (
    "A replay needs room for its own copy of the state. Free yours with `del state`, or move it to "
    "the host with `state = jax.device_get(state)`, and try again. The recording needs neither."
)


def is_out_of_memory(error: BaseException) -> bool:
    """JAX's C++ dispatcher raises XLA's errors as a `ValueError` that starts with their status."""
    first = str(error).lstrip().partition("\n")[0]
    is_xlas = isinstance(error, jax.errors.JaxRuntimeError) or bool(XLA_STATUS.match(first))
    return is_xlas and "callback" not in first.lower() and bool(_EXHAUSTED.search(first))


def is_outside_the_pool(text: str) -> bool:
    """Whether the GPU's driver refused, where no array was asked for."""
    return "CUDA_ERROR_OUT_OF_MEMORY" in text and requested_bytes(text) is None


def requested_bytes(text: str) -> int | None:
    """The size of the request that failed. A CPU gives bytes, a GPU `14.38GiB`, a TPU `14.38G`."""
    found = _AMOUNT.search(text)
    return round(float(found[1]) * 1024 ** "BKMGTP".index(found[2][0].upper())) if found else None

"""The user's code inside a jaxpr that a library traced, such as a model inside a sampler."""

from itertools import takewhile

from ..pysource.frames import Owner, frames_of, owner_of, starts_staging
from .jaxprs import Jaxpr, function_of, walk


def users_function_in(jaxpr: Jaxpr) -> str | None:
    """The name of the first that wrote any of its equations."""
    if owner_of(function_of(jaxpr)[1] or __file__) is not Owner.LIBRARY:
        return None
    for *_, eqn in walk(jaxpr):
        codes = (code for code, _ in frames_of(eqn.source_info.traceback))
        inside = takewhile(lambda code: not starts_staging(code), codes)
        if users := [code for code in inside if owner_of(code.co_filename) is Owner.USER]:
            return users[-1].co_name
    return None

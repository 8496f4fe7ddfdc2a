"""Reading, rewriting and interpreting jaxprs."""

from .. import _jax as _jax

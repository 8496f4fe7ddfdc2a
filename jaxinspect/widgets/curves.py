"""A number over many steps, cut down to what a chart can show."""

from typing import Any

import numpy as np

from ..render.numbers import distinct_texts, json_number
from .catalog import Json

_MOST_BUCKETS = 500


def bucket_width(steps: int) -> int:
    return -(-steps // _MOST_BUCKETS)


def buckets(curve: Any, gaps: Any, width: int) -> Json:
    """For each `width` steps: the finite extremes, and the first step that is not finite."""
    is_complex = np.iscomplexobj(curve)
    with np.errstate(all="ignore"):
        values = (np.abs(curve) if is_complex else curve).astype(np.float64)
    is_finite = np.isfinite(values)
    is_bad = ~is_finite
    if gaps is not None:
        is_finite[gaps] = is_bad[gaps] = False
    starts = np.arange(0, len(values), width)
    low, high = (
        x.reduceat(np.where(is_finite, values, np.nan), starts) for x in (np.fmin, np.fmax)
    )
    bad = np.minimum.reduceat(np.where(is_bad, np.arange(len(values)), len(values)), starts)
    number = int if curve.dtype.kind in "iub" else float
    ends = [None if np.isnan(x) else number(x) for x in (*low, *high)]
    texts = distinct_texts(ends) if width == 1 else [distinct_texts([x])[0] for x in ends]
    count = len(starts)
    return {
        "low": ends[:count],
        "high": ends[count:],
        "texts": [
            "" if a == "None" else a if a == b else f"{a} to {b}"
            for a, b in zip(texts[:count], texts[count:], strict=True)
        ],
        "bad": [[int(x), json_number(values[x])] if x < len(values) else None for x in bad],
        "isAbsolute": is_complex,
        "isCounter": number is int and bool((np.diff(values[is_finite]) >= 0).all()),
    }

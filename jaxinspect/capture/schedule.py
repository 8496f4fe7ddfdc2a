"""How long a recording waits between checkpoints."""

SHORTEST_INTERVAL_S = 1.0
COPIED_BYTES_PER_S = 1e9
"""A guess, for what has not been timed."""
_INTERVAL_PER_CHECKPOINT = 150
"""So that checkpoints take under 1% of the run."""
_RARER = 2.7
"""They come so many times more rarely still, while a replay from one stays quick."""
_QUICK_REPLAY_S, _QUICK_SHARE = 20.0, 0.2
"""A quick replay is within both: these seconds, and this share of the run so far."""


def interval_s(checkpoint_s: float, run_s: float) -> float:
    """The time until the next, for checkpoints that take so long and a run of this length."""
    least = _INTERVAL_PER_CHECKPOINT * checkpoint_s
    return max(least, min(_RARER * least, _QUICK_REPLAY_S, _QUICK_SHARE * run_s))

"""Runs a program in two ways, or two programs, and finds where their values part.

errors      How far apart two arrays are, and how much of that rounding explains
products    What an accelerator's products add to that
sides       One way to evaluate a program, with the lazy evaluator. `float64` is another,
            which computes with `host_rules` where it can
sweeps      One pass over a side, which keeps a small sketch of every value
origins     For two sides of one graph: the operation that makes an error
matching    For two graphs: the first value that the other never computes
references  The same against named arrays. `fusion`, `shards` and `unbatched` serve other sides
comparing   `Program.compare`. `reports` puts what it finds into words
"""

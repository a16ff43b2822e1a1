"""How a loop runs: `g.N` over blocks, `l.N` over threads, or `unr`, `ilp`, `vec`, `l.auto`."""

BLOCK_AXES = ("g.0", "g.1", "g.2")
THREAD_AXES = ("l.0", "l.1", "l.2")
AXES = BLOCK_AXES + THREAD_AXES
INNERMOST = ("ilp", "vec")
"""These loops move innermost, and each statement has its own copy of them."""
UNROLLED = ("unr", *INNERMOST)
AUTO = "l.auto"
TAGS = (*AXES, *UNROLLED, AUTO)

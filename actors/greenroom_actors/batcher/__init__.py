"""The batcher: one queue, and the batches that are cut from it.

The `actor` asks a policy what to do, and carries it out over a `link` to each instance. `policy` is
Triton's rule for when a batch leaves, over a `queue` and a `selection` of who may share one.
`admission` has the queue's limits, and `retry` finds the request that made a batch fail.
"""

"""Dynamic batching: stateless requests, batched as they come.

The `scheduler` puts a `cache` in front of one batcher. With a latency target, that batcher's policy
is `latency`, which learns a cost `curve` and makes a `forecast` of its queue.
"""

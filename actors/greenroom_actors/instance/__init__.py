"""Instances: the actors that each run one copy of a model.

A scheduler owns a `pool` of them. Each `actor` holds a `model_copy`, and replaces it if it hangs or
its process dies. One of the `executors` makes the copy's calls, in the stages of the `runner`.
The engine's `rate_limiter` decides which instances may run at once.
"""

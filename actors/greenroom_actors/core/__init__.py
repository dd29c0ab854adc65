"""Requests, responses, batches and errors: the plain data that the actors pass around.

A call becomes a `request`. A `policy` picks those that leave together, and they go to an instance
as a `job`. Its `model` sees them as a `batch`, and each caller gets a `response`, a `stream` of
them, or one of the `errors`. Observers read only the `records` of what happened and the `snapshots`
of what is there now.
"""

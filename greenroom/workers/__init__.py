"""Instances whose model is in another process: a child, or a Ray actor.

A config names one of the `placements`, which makes a `RemoteExecutor` (`executor`). That gathers
and splits batches in the engine's process, and sends each through a `Transport` (`process` or
`ray_actor`) to a `WorkerService` (`service`), which calls the model. `packing` pickles whatever is
the user's own, so that a value which cannot cross fails only its own request.
"""

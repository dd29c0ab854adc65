"""The places where a model can run.

An instance gives each job to its `Executor` (`base`), which takes it through the stages of a
`Runner` and posts the outcome back to the loop. A plain model runs on a `thread`, and an
`async def` on the `loop` itself. `greenroom.workers` extends the first for other processes.

Every executor keeps three promises. Whatever a model or hook raises becomes the failure of that one
call. Once it has stopped, it holds no reference to the model. And `stopped` has a time limit.
"""

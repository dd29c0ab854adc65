"""Tensor and pipeline parallelism: one model, split between ranks.

`layout` says what each rank holds, and `sharding` cuts a model down to that. Rank 0 is the
instance's own thread (`model`). Its `driver` starts the others' `processes` and sends them each
call to its runner, which their `worker` repeats. Every rank's `runner` exchanges tensors through a
`communicator`: within a layer by all-reduce, and between layers through a `pipeline`.
"""

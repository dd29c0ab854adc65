"""The ONNX Runtime adapter.

`config` completes a config from the graph's inputs and outputs. `model` checks a guessed batch axis
with `backends.batch_check`, and runs the sessions.
"""

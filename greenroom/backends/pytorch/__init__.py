"""The PyTorch adapter.

`model` completes the config, places the module and runs it. `call` matches named inputs to the
parameters of `forward`, and names what it returns.
"""

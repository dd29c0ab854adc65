"""Triton's model repository: a folder for each model, with its config and numbered versions.

`repository` decides what to load and when. `folders` finds the files, and `backends` turns one into
an ONNX, PyTorch or Python model. Those two read the disk, so they run off the loop.
"""

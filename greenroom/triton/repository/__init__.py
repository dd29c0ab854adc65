"""Triton's model repository: a folder for each model, with its config and numbered versions.

`repository` decides what to load and when. `folders` finds the files, `configs` reads and completes
a config, and `backends` turns a file into a model. Those three read the disk, off the loop.
"""

"""The four schedulers. Each serves one load of a model, and decides where its requests wait.

`dynamic` has one queue for all instances. `sequence` has one for each, and keeps a sequence in its
slot. `generation` plans a language model's steps, and `ensemble` calls other models. They share a
`base`, which admits requests, and none imports another. A `definition` is what one is built from.
"""

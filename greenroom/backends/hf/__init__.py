"""Runs transformers' models on packed tokens. Language models and encoders share it.

`checkpoint` reads a model's config and loads its weights, with any adapter merged by `lora`.
`families` says which architectures run, and what sets each apart. The model's own code then runs,
with `attention` plugged in and, on a CPU, with quicker `layers`. Both call the C of `native`.
"""

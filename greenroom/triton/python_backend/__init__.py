"""Triton's Python backend: the engine's side of a model.py, which runs in a stub process.

`model` completes the config, and gives each instance an `executor`. That starts a stub through
`client`, and sends it batches, which `collector` packs and reads back. All of this is on the loop,
so a batch crosses no thread.

The model's code reaches the engine over `services`: for its calls to other models (`calls`), and
for answers that come later or many times (`senders`).
"""

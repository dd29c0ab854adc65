"""Trained draft heads: `medusa`, `redrafter` and `eagle`.

Each has a network (`base`) that is read from `files`, and a `proposer` that runs it. `growth`
builds a tree level by level. Training is in `greenroom.tools.train_draft`.
"""

"""Attention over packed tokens and a paged cache.

`interface` plugs into transformers, and passes each layer's call to the step's forward context.
That hands it to a backend, `native`, `cuda` or `pytorch`, with the step's `metadata`. `probe`
checks at load that a model asks for nothing which the backends would drop.
"""

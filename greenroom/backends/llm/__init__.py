"""Runs transformers' language models over a paged KV cache. Needs the `llm` extra.

`model` takes each step from the scheduler. Its buffers become `tensors` on the device, by an
`upload`. The `runner` makes the forward pass, in which attention reaches the cache through
`paging`, and the `sampler` draws tokens from the logits.

`speculation` then drafts for the next step, perhaps with trained `heads`. `parallel` splits the
runner between ranks, and `handover` moves a prompt's cache to another engine.
"""

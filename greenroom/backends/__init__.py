"""Adapters for model runtimes. Each imports its runtime only when it is used.

`onnx` and `pytorch` run any tensor model. They share a `contract` with its config, and a
`batch_check` for a batch axis that was guessed. `llm` generates text, and `encoder` embeds, ranks
and classifies it. Both take checkpoints and transformers' model code from `hf`.
"""

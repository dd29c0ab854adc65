"""Runs transformers' language models over a paged KV cache. Needs the `llm` extra."""

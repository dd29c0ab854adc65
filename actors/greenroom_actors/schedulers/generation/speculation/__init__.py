"""Speculative decoding without tensors: trees of draft tokens, and how much of each to check."""

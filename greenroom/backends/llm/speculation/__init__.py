"""Speculative decoding on the model's thread: the proposers, and the checking of their trees."""

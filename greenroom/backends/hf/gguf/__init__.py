"""GGUF, llama.cpp's format: one file with a model's settings, vocabulary and weights.

`file` reads the container, and `checkpoint` says what is in it in transformers' terms.
"""

"""Tensors, their data types, and the memory that they live in."""

"""Triton's model repository, Python backend and config checker."""

"""Triton's Python backend: runs a model.py written for `triton_python_backend_utils`."""

"""Tensors, their data types, and the memory that they live in.

`host` borrows a caller's tensor from any library and hands results back to that library. `dtypes`
maps Triton's type names to NumPy's, and `memory` pools buffers. `gpu` is imported only when needed.
"""

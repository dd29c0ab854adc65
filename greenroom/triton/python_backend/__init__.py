"""Triton's Python backend: runs a model.py written for `triton_python_backend_utils`.

`model` is the gr.Model that runs the file, which `modules` imports into a package of its own.
There, `utils` stands in for Triton's module, with the classes of `values`, `requests` and
`auto_complete`; they find their engine through `context`. `collector` hands each request over
apart, and reads the answers. An answer that comes later, or many times, goes through `senders`.
"""

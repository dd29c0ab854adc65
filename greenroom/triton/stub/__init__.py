"""The stub: the process in which one instance of a model.py runs, as in Triton.

This folder is first on that process's path, so the model finds `triton_python_backend_utils` here.
That package's imports are relative, since under that name it starts without the rest of greenroom.
"""

import importlib
import sys
from pathlib import Path

# With the tests on the path, PyTorch would take their triton folder for the compiler of that name.
_path = sys.path.copy()
sys.path[:] = [entry for entry in _path if Path(entry) != Path(__file__).parents[1]]
try:
    importlib.import_module("transformers.modeling_utils")
finally:
    sys.path[:] = _path

"""PyTorch files, called as Triton's PyTorch backend calls them."""

import warnings
from pathlib import Path
from typing import Any

from greenroom.backends.pytorch.model import TorchModel
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require


def read_torch_file(file: Path) -> TorchModel:
    torch: Any = require("torch", extra="torch", needed_for="A PyTorch model file")
    try:
        if file.suffix.lower() == ".pt2":
            return TorchModel(torch.export.load(file).module())
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return TorchModel(torch.jit.load(file, map_location="cpu"))
    except Exception as error:
        raise ConfigError(
            f"PyTorch cannot load {file}: {str(error).partition('. ')[0]}. It must come from "
            "torch.jit.save, or from torch.export.save as a .pt2; torch.save is not enough."
        ) from error

"""Reads and writes the folders in which draft heads are published."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from zipfile import is_zipfile

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor, nn

from greenroom_actors.config.checks import is_whole
from greenroom_actors.core.errors import ConfigError

FORMAT_KEY, FORMAT_VERSION = "greenroom_format_version", 1

_WEIGHTS = (  # The first that exists is read.
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARDS = {
    "model.safetensors.index.json": ["model-*.safetensors"],
    "pytorch_model.bin.index.json": ["pytorch_model-*.bin"],
}


@dataclass(frozen=True)
class HeadsFile:
    label: str  # For messages: the option and its path.
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    def refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self.label}: {problem}.")

    def shape(self, name: str) -> tuple[int, int]:
        """A matrix's outputs and inputs."""
        if name not in self.tensors:
            found = ", ".join(sorted(self.tensors)[:3]) or "none"
            self.refuse(
                f"it has no tensor {name}, so it is another kind of checkpoint. Its tensors "
                f"begin with: {found}"
            )
        if len(shape := self.tensors[name].shape) != 2:
            self.refuse(f"{name} must be a matrix, but has the shape {list(shape)}")
        return shape[0], shape[1]

    def count(self, pattern: str) -> int:
        """How many tensors are named by the pattern with 0, 1, 2 and so on."""
        count = 0
        while pattern.format(count) in self.tensors:
            count += 1
        return count

    def match(self, what: str, own: object, targets: int) -> None:
        if own != targets:
            self.refuse(
                f"the heads are for a {what} of {own}, but the model's is {targets}. Use heads "
                "trained for this model; `greenroom train-draft` makes them"
            )

    def token_map(self, tokens: Tensor | None, vocab_size: int) -> Tensor | None:
        """Checks the ids of a reduced vocabulary."""
        if tokens is None:
            return None
        if tokens.ndim != 1 or tokens.is_floating_point() or not len(tokens):
            self.refuse("its draft vocabulary is not a list of token ids")
        least, most = int(tokens.min()), int(tokens.max())
        if least < 0 or most >= vocab_size:
            self.refuse(
                f"its draft vocabulary has ids from {least} to {most}, but the model's "
                f"vocabulary is {vocab_size}"
            )
        if len(set(tokens.tolist())) < len(tokens):
            self.refuse("its draft vocabulary names a token twice")
        return tokens.long()

    def fill(self, network: nn.Module, spare: Collection[str] = ()) -> None:
        """Gives a network its weights. Any tensor that it has no place for must be `spare`."""
        places = network.state_dict()
        for name, place in places.items():
            if name not in self.tensors:
                self.refuse(f"it lacks the tensor {name}")
            if (shape := self.tensors[name].shape) != place.shape:
                self.refuse(f"{name} has the shape {list(shape)}, not {list(place.shape)}")
            if not self.tensors[name].is_floating_point():
                self.refuse(f"{name} is quantised. Use the original checkpoint")
        if unknown := sorted(self.tensors.keys() - places.keys() - set(spare)):
            self.refuse(f"it has a tensor that this layout has no place for: {unknown[0]}")
        network.load_state_dict({name: self.tensors[name] for name in places}, assign=True)


def read_heads(option: str, source: str) -> HeadsFile:
    """`source` is a folder, a weights file in one, or a name on the Hub. Raises ConfigError."""
    label = f"{option}({source!r})"
    try:
        weights = _find_weights(source)
        config = _read_json(path) if (path := weights.parent / "config.json").exists() else {}
        file = HeadsFile(label, config, _read_tensors(weights))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{label}: {error}") from error
    version = config.get(FORMAT_KEY, FORMAT_VERSION)
    if not is_whole(version, 1) or version > FORMAT_VERSION:
        file.refuse(
            f"its {FORMAT_KEY} is {version!r}, and this greenroom reads up to {FORMAT_VERSION}. "
            "Upgrade greenroom, or train the heads again"
        )
    return file


def write_heads(weights: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """In bfloat16, which halves what a draft has to read from memory. Raises ConfigError."""
    stored = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor).cpu().clone()
        for name, tensor in tensors.items()
    }
    text = json.dumps({FORMAT_KEY: FORMAT_VERSION, **config}, indent=2)
    try:
        safetensors.torch.save_file(stored, weights, metadata={"format": "pt"})
        (weights.parent / "config.json").write_text(text + "\n", encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"The heads could not be saved in {weights.parent}: {error}") from error


def _find_weights(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        path = _download(source)
    for name in _WEIGHTS:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(f"the folder has none of {', '.join(_WEIGHTS)}.")


def _download(name: str) -> Path:
    """Only the weights that will be read, since many are published in two formats."""
    try:
        for weights in _WEIGHTS:
            patterns = ["config.json", weights, *_SHARDS.get(weights, ())]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
            if (folder / weights).is_file():
                break
    except Exception as error:  # The client has many kinds, with no common base.
        raise FileNotFoundError(f"it is no file, folder or Hugging Face model: {error}") from error
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())  # From bytes, it reads past a byte order mark.
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} must hold a JSON object.")
    return fields


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped where the format allows, so that only the tensors that are used are read."""
    if path.name.endswith(".index.json"):
        shards = _read_json(path).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{path.name} has no weight_map.")
        parts = [_read_shard(path.parent / shard) for shard in set(map(str, shards.values()))]
        return {name: tensor for part in parts for name, tensor in part.items()}
    return _read_shard(path)


def _read_shard(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # A broken pickle can raise anything.
        raise ValueError(
            f"{path.name} is damaged, or holds more than tensors, which is never loaded since it "
            f"could run code ({type(error).__name__}: {str(error)[:80]})."
        ) from error
    if not isinstance(found, Mapping) or not all(isinstance(t, Tensor) for t in found.values()):
        raise ValueError(f"{path.name} must map names to tensors, as a state_dict does.")
    return {str(name): tensor for name, tensor in found.items()}

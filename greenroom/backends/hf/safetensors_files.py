"""Finds a checkpoint's tensors in its safetensors files, to read one at a time."""

import json
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from greenroom.backends.hf.layers.stored import StoredWeight
from greenroom_actors.core.errors import ConfigError

_HEAD = "lm_head.weight"


def safetensors_weights(source: str, config: Any) -> dict[str, StoredWeight] | None:
    """By name, or None if they are in another format. Raises ConfigError."""
    if getattr(config, "transformers_weights", None) or not (files := _files(source)):
        return None
    weights: dict[str, StoredWeight] = {}
    for file in files:
        try:
            weights |= _stored_in(file)
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{file!r} is damaged or cut off ({error}). Download it again."
            ) from error
    if config.tie_word_embeddings and (head := weights.get(_HEAD)) is not None:
        # Some files hold a tied weight twice, and stand-ins would never look the same.
        twins = (w for n, w in weights.items() if n != _HEAD and w.shape == head.shape)
        if any(torch.equal(head.mapped(), twin.mapped()) for twin in twins):
            del weights[_HEAD]
    return weights


def _files(source: str) -> list[str]:
    if whole := _find(source, SAFE_WEIGHTS_NAME):
        return [whole]
    if index := _find(source, SAFE_WEIGHTS_INDEX_NAME):
        return list(get_checkpoint_shard_files(source, index)[0])  # type: ignore[no-untyped-call]
    return []


def _find(source: str, name: str) -> str | None:
    try:
        return cached_file(source, name)
    except OSError:
        return None


def _stored_in(file: str) -> dict[str, StoredWeight]:
    """The library checks the file. It would parse the header again for each new mapping."""
    with safe_open(file, "pt") as opened, open(file, "rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        weights, start = {}, raw.tell()
        for name in opened.keys():  # noqa: SIM118
            tensor, offset = opened.get_tensor(name), start + header[name]["data_offsets"][0]
            read = partial(_map, file, offset, tensor.shape, tensor.dtype)
            weights[name] = StoredWeight(tuple(tensor.shape), read, read)
    return weights


def _map(file: str, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A matrix has a mapping of its own, which ends with it. The rest are copied."""
    if not shape.numel():
        return torch.empty(shape, dtype=dtype)
    data = torch.from_numpy(np.memmap(file, np.uint8, "c", offset, shape.numel() * dtype.itemsize))
    mapped = len(shape) >= 2 and not offset % dtype.itemsize
    return (data if mapped else data.clone()).view(dtype).view(shape)

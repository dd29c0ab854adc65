"""The model that an encoder's instances run: packed tokens in, one row for each text out."""

import threading
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.validator import EncoderInfo
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_runtime.tensors.host import Array


class EncoderNetwork(Protocol):
    def run(self, ids: Array, types: Array, lengths: Array, unpooled: Array) -> Array:
        """One float32 row for each text. Safe on several threads at once."""


class _SharedNetworks:
    """The instances on one device share one copy of the weights, which goes with the last."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_device: WeakValueDictionary[str, EncoderNetwork] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedNetworks, ()  # A worker process loads its own.


class EncoderModel(Model):
    input_memory = ("host",)

    def __init__(self, checkpoint: EncoderCheckpoint, info: EncoderInfo, threads: int) -> None:
        self._checkpoint = checkpoint
        self._info = info
        self._threads = threads
        self._shared = _SharedNetworks()
        self._network: EncoderNetwork | None = None

    def load(self, instance: InstanceInfo) -> None:
        groups = instance.config.instance_group
        share = max(self._threads // sum(group.count for group in groups), 1)
        if self._info.backend == "torch":
            import torch

            torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
            torch.set_num_threads(share)
        with self._shared.lock:
            if (network := self._shared.by_device.get(instance.device)) is None:
                network = self._shared.by_device[instance.device] = self._open(instance.device)
        self._network = network

    def execute(self, batch: Batch) -> dict[str, Array]:
        assert self._network is not None
        ids, types, counts = (
            np.asarray(batch[n]) for n in ("input_ids", "token_type_ids", "counts")
        )
        rows = self._network.run(ids, types, counts[:, 0], counts[:, 1])
        for layer in self._checkpoint.layers:
            rows = layer(rows)
        return {"rows": rows, "counts": counts}

    def unload(self) -> None:
        self._network = None

    def _open(self, device: str) -> EncoderNetwork:
        from greenroom.backends.encoder.padded import PaddedNetwork

        return PaddedNetwork(self._checkpoint, device, self._info.dtype, self._info.max_num_tokens)

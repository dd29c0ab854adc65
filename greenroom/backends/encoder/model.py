"""The model that an encoder's instances run: packed tokens in, one row for each text out."""

import logging
import threading
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.native.architecture import unsupported
from greenroom.backends.encoder.native.network import ENCODER_KERNELS, NativeNetwork
from greenroom.backends.encoder.validator import EncoderInfo
from greenroom.backends.hf.native.library import NoKernels
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.core.model import FastModel, InstanceInfo
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

_log = logging.getLogger("greenroom")


def choose_network(
    checkpoint: EncoderCheckpoint, backend: str, dtype: str, *, on_cpu: bool
) -> tuple[str, str]:
    """The backend, and the type of its products, in place of any "auto". Raises ConfigError."""
    source, why = checkpoint.files.source, unsupported(checkpoint)
    if not on_cpu or dtype not in ("auto", "float32"):
        why = "they run on a CPU, with dtype auto or float32"
    if backend != "torch" and why is None:
        try:
            integer = ENCODER_KERNELS.load().prefers_integers()
            return "native", "int16" if integer and dtype == "auto" else "float32"
        except NoKernels as error:
            why = str(error)
            if backend == "auto":
                _log.warning("Encoding in PyTorch. The native kernels are quicker, but %s", why)
    if backend == "native":
        raise ConfigError(f"The native kernels cannot run {source!r}, since {why}.")
    require("torch", extra="encoders", needed_for=f"Without the native kernels, {source!r}")
    if dtype == "auto":
        dtype = "float32" if on_cpu else str(checkpoint.config.dtype or "float32")
    return "torch", dtype.removeprefix("torch.")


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


class EncoderModel(FastModel):
    input_memory = ("host",)

    def __init__(self, checkpoint: EncoderCheckpoint, info: EncoderInfo, threads: int) -> None:
        self.fast_paths: dict[str, str] = {}
        self._checkpoint = checkpoint
        self._info = info
        self._threads = threads
        self._shared = _SharedNetworks()
        self._network: EncoderNetwork | None = None

    def load(self, instance: InstanceInfo) -> None:
        groups = instance.config.instance_group
        share = max(self._threads // sum(group.count for group in groups), 1)
        # Instances in this process share the cores as they go. Workers cannot see each other.
        threads = share if any(group.placement for group in groups) else self._threads
        if self._info.backend == "torch":
            import torch

            torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
            torch.set_num_threads(share)
        with self._shared.lock:
            if (network := self._shared.by_device.get(instance.device)) is None:
                network = self._shared.by_device[instance.device] = self._open(
                    instance.device, threads
                )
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

    def _open(self, device: str, threads: int) -> EncoderNetwork:
        if self._info.backend == "native":
            return NativeNetwork(self._checkpoint, self._info.dtype, threads)
        from greenroom.backends.encoder.padded import PaddedNetwork
        from greenroom.backends.hf import fast_paths

        info = self._info
        network = PaddedNetwork(self._checkpoint, device, info.dtype, info.max_num_tokens)
        if fast_paths.is_gpu(device):
            network.try_packing(paths := fast_paths.FastPaths(info.source))
            self.fast_paths.update(paths)
        return network

"""Copies each request's part of a GPU model's outputs to where its caller is."""

from typing import Any

import numpy as np
from msgspec import Struct

import greenroom_kernels as cuda
from greenroom_actors.collector.host import copy_failed, cut_on_host
from greenroom_actors.collector.layout import Shape
from greenroom_actors.collector.splitting import OutputPart
from greenroom_actors.core.response import Response
from greenroom_runtime.tensors.gpu import DeviceTensor, Transfer
from greenroom_runtime.tensors.gpu.blocking import empty
from greenroom_runtime.tensors.gpu.transfer import EVERY_REQUEST
from greenroom_runtime.tensors.host import Array, Tensor, send_home, to_library


class _PendingOutput(Struct, frozen=True):
    """Holds a tensor's place in a response, until its copy has run."""

    number: int
    tensor: DeviceTensor | Array
    piece: OutputPart


class DeviceOutputs:
    """`cut` only plans, so that a whole batch's outputs share one transfer and one wait."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._promised = 0
        self._model_is_done = False

    def cut(self, output: Tensor, view: Shape, pieces: list[OutputPart], /) -> list[Any]:
        transfer = self._transfer
        if not isinstance(output, DeviceTensor):
            if not self._model_is_done:  # It may have only queued its own copy to the host.
                transfer.stream.synchronize()
                self._model_is_done = True
            return cut_on_host(output, view, pieces)
        if output.shape != view:
            if not output.contiguous:
                strided, output = output, transfer.on_device(output.dtype, output.shape)
                transfer.copy(output, strided)
                transfer.submit()
            output = output.reshape(view)
        return [self._promise(output[piece.cut.window], piece) for piece in pieces]

    def deliver(self, results: list[Any]) -> None:
        """Run the copies, then fill in each response, or replace it with its error."""
        self._transfer.submit()
        self._transfer.finish()
        if error := self._transfer.failed.get(EVERY_REQUEST):
            raise error
        for position, result in enumerate(results):
            if type(result) is not Response:
                continue
            try:
                for name, value in result.items():
                    if type(value) is _PendingOutput:
                        result[name] = self._keep(value)
            except Exception as error:
                results[position] = copy_failed(f"Output {name!r}", error)

    def _promise(self, source: DeviceTensor, piece: OutputPart) -> object:
        transfer, shape = self._transfer, piece.cut.shape
        here = transfer.stream.device.index
        gpu = here if piece.kept else (piece.home.gpu if piece.home else None)
        tensor: DeviceTensor | Array
        try:
            if gpu is None:
                tensor = np.empty(shape, source.dtype)
            elif gpu == here:
                tensor = transfer.new_tensor(source.dtype, shape)
            else:
                tensor = empty(gpu, source.dtype, shape)
        except (cuda.CudaError, MemoryError) as error:  # If our own device is lost, we soon hear.
            return copy_failed("An output", error)
        self._promised += 1
        transfer.copy(tensor, source, self._promised)
        return _PendingOutput(self._promised, tensor, piece)

    def _keep(self, promised: _PendingOutput) -> object:
        if error := self._transfer.failed.get(promised.number):
            raise error
        tensor, home = promised.tensor, promised.piece.home
        if promised.piece.kept or home is None:
            return tensor
        if isinstance(tensor, DeviceTensor):
            return to_library(tensor, home.library)
        return send_home(tensor, home)

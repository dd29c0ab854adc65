"""The collector of an instance that runs on the CPU."""

import functools
import sys
from math import prod
from typing import Any

import numpy as np

from greenroom_actors.collector.base import Collected, Collector
from greenroom_actors.collector.gather import (
    POOLED_BYTES,
    Copier,
    coalesced,
    join_small,
    make_batch_input,
    pad_into,
)
from greenroom_actors.collector.layout import BatchLayout, OutputKey, Shape
from greenroom_actors.collector.splitting import OutputPart, as_output, split_returned
from greenroom_actors.core.batch import make_batch
from greenroom_actors.core.errors import Error, ModelError
from greenroom_actors.core.job import Job, Results
from greenroom_actors.core.request import Request
from greenroom_actors.core.response import Response
from greenroom_runtime.tensors.host import Array, Buffers, Tensor, filled, on_host, send_home
from greenroom_runtime.tensors.memory import BufferPool, PooledBuffer

HOST_POOL_BYTES = 256 * 2**20
_LOOP_COPY_BYTES = 16 * 2**20  # A larger copy would stall the loop for milliseconds.
# Many small rows cost more to hand out than to copy. The loop does that, while the model runs on.
_CUT_ON_LOOP_BYTES = 64 * 2**10
_CUT_ON_LOOP_REQUESTS = 4

_copy = np.ndarray.copy


class HostCollector(Collector):
    def __init__(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._copier = Copier()
        self.pool: BufferPool[Array] = BufferPool(_allocate, _free, HOST_POOL_BYTES)
        self._wanted: tuple[object, list[OutputKey]] = None, []  # For the names last returned.
        self._returned: list[PooledBuffer[Array]] = []

    def blocks(self, job: Job) -> bool:
        if (shared := job.spec) is not None and shared.plain and shared.home is None:
            return shared.nbytes * len(job.requests) > _LOOP_COPY_BYTES
        specs = [request.spec for request in job.requests]
        return sum(spec.nbytes for spec in specs) > _LOOP_COPY_BYTES or any(
            not spec.plain or (spec.home is not None and spec.home.gpu is not None)
            for spec in specs
        )

    def collect(self, job: Job) -> Collected:
        layout, payloads = self._layout, job.payloads
        batch = make_batch(job, {})
        collected = Collected(batch)
        plain = True
        for spec in job.specs():
            plain &= spec.plain
        try:
            for name in payloads[0]:
                parts = [payload[name] for payload in payloads]
                if not plain:
                    parts = _fetch(name, parts, collected)
                if layout.simple:
                    shape = (job.record.rows, *parts[0].shape[1:])
                    batch[name] = self._join(parts, shape, collected, plain)
                else:
                    batch[name] = self.gather(name, parts, collected, plain)
            for supplied in layout.batch_inputs:
                batch[supplied.target_name] = make_batch_input(supplied, payloads)
        except BaseException:
            self.release(collected)
            raise
        return collected

    def gather(self, name: str, parts: list[Any], collected: Collected, plain: bool) -> Array:
        """One input of any kind, in the shape that the model sees."""
        layout = self._layout
        parts = parts if layout.has_rows(name) else parts[:1]
        shapes = [part.shape for part in parts]
        shape = layout.gathered_shape(name, shapes)
        if name in layout.padded and any(other[1:] != shape[1:] for other in shapes):
            array = self._allocate(shape, parts[0].dtype, collected)
            pad_into(array, parts, layout.padded[name])
        else:
            array = self._join(parts, shape, collected, plain)
        return array.reshape(layout.model_shape(name, shape))

    def split(
        self, job: Job, collected: Collected, returned: Any, partial: bool
    ) -> tuple[Results, bool]:
        layout = self._layout
        if layout.simple and isinstance(returned, dict) and not (partial or collected.failures):
            for spec in job.specs():
                if spec.rows != 1 or spec.outputs is not None or spec.home is not None:
                    break
            else:
                return self._split_single_rows(job, returned), True
        return split_returned(layout, job, returned, partial, cut_on_host)

    def release(self, collected: Collected) -> None:
        if collected.leases is None:
            return
        collected.batch = None
        # What the model returned or raised may still be a view of these. See `_reclaim`.
        self._returned += collected.leases
        collected.leases = None

    def close(self) -> None:
        self._reclaim()
        self.pool.close()
        self._copier.close()

    def _split_single_rows(self, job: Job, returned: dict[str, Any]) -> Results:
        """The common case, with the least work for each request."""
        layout, requests = self._layout, job.requests
        if (names := (*returned,)) != self._wanted[0]:
            self._wanted = names, layout.wanted(returned, None, False)
        outputs, nbytes = {}, 0
        for name, key in self._wanted[1]:
            output = returned[name]
            if type(output) is not np.ndarray or output.dtype.kind not in "fiub":
                output = on_host(as_output(name, output))
            layout.check_output(name, output.dtype, shape := output.shape)
            if not shape or shape[0] != len(requests):
                layout.output_rows(job, name, shape)
            outputs[key] = output
            nbytes += output.nbytes
        if nbytes > _CUT_ON_LOOP_BYTES or len(requests) < _CUT_ON_LOOP_REQUESTS:
            return _respond_by_row(requests, outputs)
        # The model may reuse its buffers, so the loop gets a copy.
        for key, output in outputs.items():
            outputs[key] = output.copy()
        return functools.partial(_respond_by_row, requests, outputs)

    def _join(self, parts: list[Any], shape: Shape, collected: Collected, plain: bool) -> Array:
        dtype = parts[0].dtype
        if plain:
            if self._layout.read_only and (view := coalesced(parts, shape)) is not None:
                return view
            if prod(shape) * dtype.itemsize < POOLED_BYTES:
                return join_small(parts, shape)
        array = self._allocate(shape, dtype, collected)
        self._copier.copy(array, parts)
        return array

    def _allocate(self, shape: Shape, dtype: np.dtype[Any], collected: Collected) -> Array:
        nbytes = prod(shape) * dtype.itemsize
        if nbytes < POOLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        self._reclaim()
        lease = self.pool.take(nbytes)
        collected.leases = [*(collected.leases or ()), lease]
        return lease.block[:nbytes].view(dtype).reshape(shape)

    def _reclaim(self) -> None:
        """Reuse the blocks that nothing views any more. A model may keep the others."""
        while self._returned:
            lease = self._returned.pop()
            if sys.getrefcount(lease.block) <= _UNSHARED:
                self.pool.give_back(lease)
            else:
                self.pool.disown(lease)


def _respond_by_row(requests: list[Request], outputs: dict[str, Array]) -> list[Any]:
    responses: list[Response] = []
    for key, output in outputs.items():
        rows = map(_copy, output[:, None])
        if responses:
            for response, row in zip(responses, rows):
                response[key] = row
            continue
        for request, row in zip(requests, rows):
            response = Response()
            response.request_record = request
            response[key] = row
            responses.append(response)
    return responses


def cut_on_host(output: Tensor, view: Shape, pieces: list[OutputPart], /) -> list[Any]:
    array = on_host(output).reshape(view)
    made: list[Any] = []
    for piece in pieces:
        window: Any = (*piece.cut.window, ...)  # With the dots, a scalar stays an array.
        own = array[window].copy().reshape(piece.cut.shape)
        try:
            made.append(own if piece.kept else send_home(own, piece.home))
        except Exception as error:
            made.append(copy_failed("An output", error))
    return made


def _fetch(name: str, parts: list[Any], collected: Collected) -> list[Any]:
    """Bring parts from a GPU one by one, so that a failed copy fails only its own request."""
    fetched = []
    for position, part in enumerate(parts):
        try:
            on_gpu = not isinstance(part, Buffers) or any(
                not isinstance(buffer, np.ndarray) for buffer in part.parts
            )
            fetched.append(on_host(part) if on_gpu else part)
        except Exception as error:
            failure = copy_failed(f"Input {name!r}", error)
            collected.failures = {**(collected.failures or {}), position: failure}
            fetched.append(filled(part.shape, part.dtype))
    return fetched


def copy_failed(what: str, cause: Exception) -> Error:
    error = ModelError(f"{what} could not be copied: {cause}")
    error.__cause__ = cause
    return error


def _allocate(nbytes: int) -> Array:
    return np.empty(nbytes, np.uint8)


def _free(block: Array) -> None:
    """The last reference frees it."""


def _count_unshared() -> int:
    lease = PooledBuffer(_allocate(1), 1, False)
    return sys.getrefcount(lease.block)


_UNSHARED = _count_unshared()

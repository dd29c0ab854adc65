"""The host's side of gather.cu and batch_copy.cu: their tables and their grids."""

from dataclasses import dataclass
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from greenroom_kernels.device import Device
from greenroom_kernels.kernel import Kernel, compile_cubin
from greenroom_kernels.streams import CudaStream

_CHUNK_BYTES = 16
_THREADS = 256
_CHUNKS_PER_THREAD = 4
_BLOCK_BYTES = _THREADS * _CHUNKS_PER_THREAD * _CHUNK_BYTES

Column = NDArray[np.int64]


def compile_copy_kernel(name: str, architecture: str) -> bytes:
    """The cubin of "gather" or "batch_copy"."""
    folder = resources.files("greenroom_kernels")
    return compile_cubin(
        f"{name}.cu",
        (folder / f"{name}.cu").read_text("utf-8"),
        architecture,
        headers=(("chunk.cuh", (folder / "chunk.cuh").read_text("utf-8")),),
        options=(f"-DTHREADS={_THREADS}", f"-DCHUNKS_PER_THREAD={_CHUNKS_PER_THREAD}"),
    )


@dataclass(frozen=True, slots=True)
class Launch:
    """A planned kernel launch. The caller owns all memory, so it uploads `table` itself."""

    table: Column
    kernel: Kernel
    work_bytes: int
    arguments: tuple[int, ...]

    def run(self, stream: CudaStream, table_address: int) -> None:
        """Queues the kernel, which reads its copy of `table` at `table_address`."""
        blocks = -(-self.work_bytes // _BLOCK_BYTES)
        self.kernel.launch(stream, blocks, _THREADS, table_address, *self.arguments)


class CopyKernels:
    """Makes many copies with one launch, between memory on one device or pinned on the host."""

    def __init__(self, device: Device) -> None:
        self._gather, self._batch_copy = (
            Kernel(device, compile_copy_kernel(name, device.architecture), name, parameters)
            for name, parameters in (("gather", "QQII"), ("batch_copy", "QI"))
        )

    def plan(self, destinations: Column, sources: Column, sizes: Column) -> Launch:
        """Plans one or more copies, none of them empty, whose destinations do not overlap."""
        count = len(sizes)
        if count == 0 or sizes.min() <= 0:
            raise ValueError("A launch needs at least one copy, and every size must be positive.")
        stops = destinations + sizes
        if (destinations[1:] == stops[:-1]).all():
            start = int(destinations[0]) % _CHUNK_BYTES
            base = int(destinations[0]) - start
            table = np.concatenate((sources, stops - base))
            return Launch(table, self._gather, int(table[-1]), (base, start, count))
        chunks = -(-stops // _CHUNK_BYTES) - destinations // _CHUNK_BYTES
        table = np.concatenate((sources, destinations, sizes, np.cumsum(chunks) * _CHUNK_BYTES))
        return Launch(table, self._batch_copy, int(table[-1]), (count,))

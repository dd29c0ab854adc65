"""Lists of byte copies: cut from strided tensors, and joined again where they are adjacent."""

import numpy as np
from numpy.typing import NDArray

from greenroom_runtime.tensors.gpu.tensor import DeviceTensor

Column = NDArray[np.int64]
Place = DeviceTensor | int
"""A tensor, or the address of contiguous memory."""


class Pieces:
    """Copies that go by the same route. Each has the number of the request that it serves."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, int, int, int]] = []
        """Destination, source, size and request."""

    def add(
        self, destination: Place, offset: int, source: Place, nbytes: int, request: int
    ) -> None:
        """All of `source`, to `offset` bytes into `destination`, both in row-major order."""
        to, origin = _start_if_contiguous(destination), _start_if_contiguous(source)
        if to is not None and origin is not None:
            self.rows.append((to + offset, origin, nbytes, request))
            return
        to_runs, to_bytes = _runs(destination, offset + nbytes)
        from_runs, from_bytes = _runs(source, nbytes)
        cuts = np.union1d(
            np.arange(0, nbytes, from_bytes), np.arange(-offset % to_bytes, nbytes, to_bytes)
        )
        self.rows += zip(
            (to_runs[(cuts + offset) // to_bytes] + (cuts + offset) % to_bytes).tolist(),
            (from_runs[cuts // from_bytes] + cuts % from_bytes).tolist(),
            np.diff(cuts, append=nbytes).tolist(),
            [request] * len(cuts),
        )

    def coalesced(self) -> tuple[Column, Column, Column, Column]:
        """Destinations, sources and sizes, and the index in `rows` at which each copy starts."""
        destinations, sources, sizes, _ = np.array(self.rows, np.int64).T
        apart = (destinations[1:] != destinations[:-1] + sizes[:-1]) | (
            sources[1:] != sources[:-1] + sizes[:-1]
        )
        starts = np.flatnonzero(np.concatenate(([True], apart)))
        return destinations[starts], sources[starts], np.add.reduceat(sizes, starts), starts


def _start_if_contiguous(place: Place) -> int | None:
    if isinstance(place, int):
        return place
    return place.address if place.contiguous else None


def _runs(place: Place, nbytes: int) -> tuple[Column, int]:
    return (np.array([place], np.int64), nbytes) if isinstance(place, int) else place.runs()

"""How ranks exchange tensors: gloo on loopback, or NCCL between GPUs.

Groups are made directly, so the program's default process group is neither used nor set.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from greenroom.backends.llm.parallel.all_reduce import BUFFER_BYTES, SharedMemoryAllReduce

_C10D: Any = torch.distributed
_MEETING = timedelta(seconds=60)
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # By default, a lost peer ends the whole process.
    "NCCL_SOCKET_IFNAME": "lo",
}


class Communicator:
    """Every member must make the same calls, in the same order.

    A peer that has gone raises ConnectionError, and one that keeps it waiting TimeoutError.
    """

    def __init__(self, rank: int, size: int, device: str) -> None:
        self.rank = rank
        self.size = size
        self.on_cpu = device == "cpu"
        self._peers = [peer for peer in range(size) if peer != rank]
        self._sums: SharedMemoryAllReduce | None = None
        self._backend: Any = None
        self._wait = _MEETING
        self._aborted = False

    def connect(self, store_path: str) -> None:
        if not self._peers:
            return
        if self.on_cpu and sys.platform == "linux":
            self._sums = SharedMemoryAllReduce(store_path, self.rank, self.size)
        store = _C10D.FileStore(store_path, self.size)
        store.set_timeout(_MEETING)
        with _peer_errors():
            self._backend = (_gloo if self.on_cpu else _nccl)(store, self.rank, self.size)
            if self._sums is not None:
                self._backend.barrier().wait()
                self._sums.connect()

    def limit_waits(self, seconds: float) -> None:
        """A peer that keeps it waiting for longer counts as lost."""
        self._wait = timedelta(seconds=max(seconds, 0.001))  # It counts in milliseconds.
        if self._peers:
            self._backend.set_timeout(self._wait)

    def output_buffer(self, like: Tensor) -> Tensor:
        """Where a layer may write the part that it will `all_reduce` next, to save a copy."""
        if self._sums is not None and 0 < like.nbytes <= BUFFER_BYTES:
            return self._sums.output_buffer(like)
        return torch.empty_like(like)

    def all_reduce(self, part: Tensor) -> Tensor:
        """All-reduce. It may overwrite `part`."""
        if not (self._peers and part.numel()):
            return part
        if self._sums is not None and part.nbytes <= BUFFER_BYTES:
            return self._sums.all_reduce(part, self._wait.total_seconds())
        with _peer_errors():
            self._backend.allreduce([part]).wait()
        return part

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.rank == source:
            self._exchange([(tensor, peer) for peer in self._peers], [])
            return tensor
        return self.receive(tensor, source)

    def gather(self, part: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        """On the first member, the parts end to end. The others get their own back."""
        if self.rank:
            self.send(part, 0)
            return part
        before, after = part.shape[:dim], part.shape[dim:][1:]
        others = [part.new_empty(*before, size, *after) for size in sizes[1:]]
        self._exchange([], list(zip(others, self._peers)))
        return torch.cat([part, *others], dim)

    def send(self, tensor: Tensor, peer: int) -> None:
        self._exchange([(tensor, peer)], [])

    def receive(self, into: Tensor, peer: int) -> Tensor:
        self._exchange([], [(into, peer)])
        return into

    def check(self) -> None:
        """NCCL does not raise when it gives up on a peer: its results are just wrong."""
        if self._peers and not self.on_cpu:
            torch.cuda.current_stream().synchronize()
            if self._aborted or self._backend.get_error().name != "SUCCESS":
                raise ConnectionError("NCCL gave up on a rank.")

    def abort(self) -> None:
        """From any thread. gloo notices by itself that a peer has gone, and NCCL may not."""
        self._aborted = True
        if (backend := self._backend) is not None and not self.on_cpu:
            backend.abort()

    def close(self) -> None:
        self.abort()
        if self._sums is not None:
            self._sums.close()
        self._backend = self._sums = None

    def _exchange(
        self, outgoing: list[tuple[Tensor, int]], incoming: list[tuple[Tensor, int]]
    ) -> None:
        backend = self._backend
        ready = [(tensor.contiguous(), peer) for tensor, peer in outgoing if tensor.numel()]
        with _peer_errors():
            works = [backend.recv([into], peer, 0) for into, peer in incoming if into.numel()]
            works += [backend.send([tensor], peer, 0) for tensor, peer in ready]
            for work in works:
                if self.on_cpu:
                    work.wait(self._wait)
                else:  # It only orders the streams. With a time limit it would block.
                    work.wait()


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        kind = TimeoutError if "timed out" in str(error).lower() else ConnectionError
        raise kind(str(error)) from None


def _gloo(store: Any, rank: int, size: int) -> Any:
    gloo = _C10D.ProcessGroupGloo
    options = gloo._Options()
    # Left to itself, it listens on whatever address the machine's name resolves to.
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._threads, options._timeout = 1, _MEETING
    return gloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int) -> Any:
    options = _C10D.ProcessGroupNCCL.Options()
    options._timeout = _MEETING
    with _defaults(_NCCL_SETTINGS):
        backend = _C10D.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))
    return backend


@contextmanager
def _defaults(settings: dict[str, str]) -> Iterator[None]:
    unset = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)

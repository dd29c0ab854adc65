"""Steps in which every sequence decodes one token, as CUDA graphs.

Such a step is padded to one of a few sizes, and its inputs are copied to fixed addresses, so one
launch replays it. Once its tokens are known, the next step is launched for the same sequences,
before the scheduler has asked for it. The GPU then works while the host replies and plans.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.overrides import TorchFunctionMode

from greenroom.backends.hf.fast_paths import FastPaths, assert_agrees
from greenroom.backends.llm.runner import ModelRunner
from greenroom.backends.llm.tensors import StepTensors
from greenroom_actors.schedulers.generation.buffers import Ints, PoolBuffers, StepBuffers
from greenroom_actors.schedulers.generation.collector import StepInput
from greenroom_actors.schedulers.generation.kv_cache.blocks import NO_BLOCK
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_kernels import get_device

GRAPHS = "CUDA graphs"

_LEAST_KEYS = 1024
_KEYS_STEP = 4  # Spare width costs little, since attention stops at each sequence's own length.
_WAITING_CALLS = frozenset(
    {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "bincount", "masked_select", "equal"}
    | {"__bool__", "__int__", "__float__", "__index__"}
)


class DecodeRows(Struct, frozen=True):
    """For each sequence, its one new token, the place of that token, and its block tables."""

    token_ids: Ints
    places: Ints
    tables: list[PoolBuffers]

    def buffers(self, key_width: int | None = None) -> StepBuffers:
        order = np.arange(len(self.places))
        return StepBuffers(
            token_ids=self.token_ids,
            position_ids=self.places,
            token_places=self.places,
            token_sequences=order,
            logit_rows=order,
            past_lengths=self.places,
            query_lengths=np.ones_like(order),
            first_beams=order,
            tables=self.tables,
            indirection=None,
            cross=None,
            key_width=key_width,
        )


class PaddedStep:
    """Inputs at fixed addresses. A spare row reads and writes the block that no sequence holds."""

    def __init__(self, size: int, key_width: int, limits: Limits, device: str) -> None:
        pools = self._pools = len(limits.pools)
        self._first_block = first = 2 + pools
        # A row is a token, its place, each pool's passed columns, and then blocks, pool by pool.
        self._columns = limits.columns(key_width)
        columns = first + pools * self._columns
        self._rows = rows = torch.zeros(size, columns, dtype=torch.int64, device=device)
        order, zeros = torch.arange(size, device=device), np.zeros(size, np.int64)
        self.tensors = StepTensors(
            host=DecodeRows(zeros, zeros, []).buffers(key_width),
            token_ids=rows[:, 0],
            position_ids=rows[:, 1],
            token_places=rows[:, 1],
            past_lengths=rows[:, 1],
            query_lengths=torch.ones_like(order),
            token_sequences=order,
            logit_rows=order,
            first_beams=order,
            passed={pool: rows[:, 2 + pool] for pool in range(pools)},
            blocks=[rows[:, first + pool :: pools] for pool in range(pools)],
            sources=[],
        )

    def fill(self, step: DecodeRows) -> None:
        first, pools = self._first_block, self._pools
        # A table may still be as wide as a longer sequence that has ended.
        widest = min(max(table.blocks.shape[1] for table in step.tables), self._columns)
        used = first + pools * widest
        # PyTorch does not reuse pinned memory until the copy from it has ended.
        staged = torch.zeros(
            len(self._rows), used, dtype=torch.int64, pin_memory=self._rows.is_cuda
        )
        real = staged.numpy()[: len(step.places)]
        real[:, 0], real[:, 1] = step.token_ids, step.places
        for pool, table in enumerate(step.tables):
            real[:, 2 + pool] = 0 if table.passed is None else table.passed
            real[:, first + pool :: pools][:, : table.blocks.shape[1]] = table.blocks[:, :widest]
        self._rows[:, :used].copy_(staged, non_blocking=True)


class CapturedStep(Struct, frozen=True):
    inputs: PaddedStep
    graph: torch.cuda.CUDAGraph
    logits: Tensor


class DecodeGraphs:
    """Captures each size when it is first needed. It leaves any other step to the runner."""

    def __init__(self, runner: ModelRunner, paths: FastPaths) -> None:
        self._runner = runner
        self._paths = paths
        self._limits, self._device = runner.kv_cache.limits, runner.kv_cache.device
        self._graphs: dict[tuple[int, int], CapturedStep] = {}
        self._memory = torch.cuda.graph_pool_handle()  # Shared, since they run one at a time.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._captures = True
        # Kept even if its capture fails: destroying it frees cuBLAS memory that the others use.
        self._newest: torch.cuda.CUDAGraph | None = None
        # The step that was launched early: a row for each (allocation, place, token), and logits.
        self._ahead: tuple[dict[tuple[object, int, int], int], Tensor] | None = None

    def compare(self, dtype: torch.dtype) -> None:
        """Raises unless replays agree with plain steps. The cache must be empty."""
        one = np.ones(1, np.int64)
        tables = [
            PoolBuffers(np.ones((1, 2), np.int32), 0 * one if pool.window else None)
            for pool in self._limits.pools
        ]
        for place in range(min(2, self._limits.max_seq_len)):
            rows = DecodeRows((1 + place) * one, place * one, tables)
            if (shape := self._shape(rows)) not in self._graphs:
                self._graphs[shape] = self._capture(*shape)
            replayed = self._replay(self._graphs[shape], rows)
            assert_agrees(
                replayed, self._runner.forward(self._runner.prepare(rows.buffers())), dtype
            )

    def forward(self, step: StepInput) -> Tensor | None:
        """The step's logits, or None if it is not for a graph."""
        ahead, self._ahead = self._ahead, None
        if not _only_decodes(step) or self._runner.watched:
            return None
        buffers = step.buffers
        if ahead is not None:
            known, logits = ahead
            wanted = zip(step.scheduled, buffers.token_ids.tolist())
            rows = [known.get((each.allocation, each.start, token), -1) for each, token in wanted]
            if rows == list(range(len(rows))):
                return logits[: len(rows)]
            if -1 not in rows:
                return logits[rows]
        return self._run(DecodeRows(buffers.token_ids, buffers.past_lengths, buffers.tables))

    def run_ahead(self, step: StepInput) -> None:
        """Launch the step that follows this sampled one, if no request joins meanwhile.

        It writes only to a sequence's own next slot. If that sequence ends and its block goes to
        another, the new owner's writes come later in the same stream.
        """
        if not _only_decodes(step) or self._runner.watched:
            return
        going = [at for at, each in enumerate(step.scheduled) if not each.state.finished]
        members, buffers = [step.scheduled[at] for at in going], step.buffers
        if not going or any(each.state.num_tokens != each.stop + 1 for each in members):
            return
        places = buffers.past_lengths[going] + 1
        tables = [
            PoolBuffers(table.blocks[going], None if table.passed is None else table.passed[going])
            for table in buffers.tables
        ]
        if not all(self._has_room(table, places) for table in tables):
            return
        tokens = [each.state.tokens(0, each.stop, each.stop + 1)[0] for each in members]
        if (logits := self._run(DecodeRows(np.array(tokens), places, tables))) is not None:
            keys = [(each.allocation, each.stop, token) for each, token in zip(members, tokens)]
            self._ahead = {key: row for row, key in enumerate(keys)}, logits

    def _has_room(self, table: PoolBuffers, places: Ints) -> bool:
        columns = places // self._limits.block_tokens - (
            0 if table.passed is None else table.passed
        )
        if columns.max() >= table.blocks.shape[1]:
            return False
        return NO_BLOCK not in table.blocks[np.arange(len(places)), columns]

    def _shape(self, rows: DecodeRows) -> tuple[int, int]:
        key_width = _LEAST_KEYS
        while key_width < rows.places.max() + 2:  # A table may have a block for the next token.
            key_width *= _KEYS_STEP
        size = 1 << (len(rows.places) - 1).bit_length()
        return size, min(key_width, self._limits.max_seq_len + 1)

    def _run(self, rows: DecodeRows) -> Tensor | None:
        if (shape := self._shape(rows)) not in self._graphs and self._captures:
            loading = get_device(torch.cuda.current_device()).loading
            if loading.acquire(blocking=False):  # Another model's load may take minutes.
                try:
                    self._graphs[shape] = self._capture(*shape)
                except Exception as error:  # Such as a lack of memory.
                    self._captures = False
                    self._paths.give_up(f"{GRAPHS} of more sizes", error)
                finally:
                    loading.release()
        return self._replay(self._graphs[shape], rows) if shape in self._graphs else None

    def _replay(self, captured: CapturedStep, rows: DecodeRows) -> Tensor:
        captured.inputs.fill(rows)
        captured.graph.replay()
        return captured.logits[: len(rows.places)]

    def _capture(self, size: int, key_width: int) -> CapturedStep:
        inputs = PaddedStep(size, key_width, self._limits, self._device)
        self._newest = graph = torch.cuda.CUDAGraph()
        stream, usual = self._stream, torch.cuda.current_stream()
        stream.wait_stream(usual)
        # After a spoiled capture, `torch.cuda.graph` alone would leave the thread on this stream.
        with torch.cuda.stream(stream), get_device(torch.cuda.current_device()).capturing:
            try:
                with _RefuseWaits():  # Libraries set themselves up, which they cannot in a capture.
                    self._runner.forward(inputs.tensors)
            finally:
                usual.wait_stream(stream)
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                logits = self._runner.forward(inputs.tensors)
        return CapturedStep(inputs, graph, logits)


class _RefuseWaits(TorchFunctionMode):
    """Finds model code that reads a tensor, as mixtures of experts do, before a capture fails."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _WAITING_CALLS:
            raise RuntimeError(f"The model calls {name} on a tensor, which waits for the GPU.")
        return func(*args, **kwargs or {})


def _only_decodes(step: StepInput) -> bool:
    buffers = step.buffers
    extras = buffers.indirection, buffers.cross, buffers.long_rope, buffers.adapters
    return (
        len(buffers.token_ids) == len(step.scheduled)
        and buffers.position_ids.ndim == 1
        and not (step.arriving or step.departing or step.speculates)
        and all(extra is None for extra in extras)
        and all(each.samples and not each.scored for each in step.scheduled)
    )

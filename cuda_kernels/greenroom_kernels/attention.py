"""Launches the kernels of paged_attention.cu. The caller owns all memory, and gives addresses."""

from dataclasses import dataclass
from importlib import resources

from greenroom_kernels.device import Device
from greenroom_kernels.kernel import Kernel, compile_cubin
from greenroom_kernels.streams import LaunchStream

_THREADS = 128
_WIDTH = 8
_MOST_CHANNELS = 256
_MOST_HEADS = 4  # For one block. More would not fit a thread's registers.
_BLOCKS_TO_FILL_A_GPU = 1024
_LEAST_SPLIT_KEYS = 64
_MOST_SPLITS = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionShape:
    dtype: str  # "float32", "float16" or "bfloat16"
    heads: int
    kv_heads: int
    channels: int

    @property
    def supported(self) -> bool:
        return self.channels % _WIDTH == 0 and self.channels <= _MOST_CHANNELS

    @property
    def heads_in_block(self) -> int:
        group = self.heads // self.kv_heads
        return max(count for count in range(1, _MOST_HEADS + 1) if group % count == 0)

    def splits(self, sequences: int, most_keys: int) -> int:
        """Few long sequences would leave most of the GPU idle, so their keys are split."""
        blocks = sequences * self.heads // self.heads_in_block
        wanted = min(_BLOCKS_TO_FILL_A_GPU // blocks, most_keys // _LEAST_SPLIT_KEYS)
        return min(max(wanted, 1), _MOST_SPLITS)

    def scratch_floats(self, sequences: int, most_keys: int) -> int:
        return sequences * self.heads * self.splits(sequences, most_keys) * (self.channels + 2)


@dataclass(frozen=True, slots=True)
class CacheAddresses:
    """Each is [KV heads, slots, channels], and begins at a multiple of 16 bytes."""

    keys: int
    values: int
    slots: int


def compile_attention(shape: AttentionShape, architecture: str) -> bytes:
    source = resources.files("greenroom_kernels") / "paged_attention.cu"
    sizes = {"THREADS": _THREADS, "CHANNELS": shape.channels, "HEADS": shape.heads_in_block}
    options = f"-D{shape.dtype.upper()}", *(f"-D{name}={size}" for name, size in sizes.items())
    return compile_cubin(source.name, source.read_text("utf-8"), architecture, options=options)


class AttentionKernels:
    """Tensors are contiguous, and [tokens, heads, channels]. Slots and counts are int64."""

    def __init__(self, device: Device, shape: AttentionShape) -> None:
        cubin = compile_attention(shape, device.architecture)
        self.shape = shape
        self._store = Kernel(device, cubin, "store", "QQQQQqii")
        self._attend = Kernel(device, cubin, "attend", "QQQQQQqiiiiff")
        self._combine = Kernel(device, cubin, "combine", "QQQiii")

    def store(
        self,
        stream: LaunchStream,
        cache: CacheAddresses,
        *,
        keys: int,
        values: int,
        slot_mapping: int,
        tokens: int,
    ) -> None:
        shape = self.shape
        blocks = _blocks(tokens * shape.kv_heads * shape.channels // _WIDTH)
        addresses = cache.keys, cache.values, keys, values, slot_mapping
        self._store.launch(
            stream, blocks, _THREADS, *addresses, cache.slots, tokens, shape.kv_heads
        )

    def attend(
        self,
        stream: LaunchStream,
        cache: CacheAddresses,
        *,
        out: int,
        scratch: int,
        queries: int,
        key_slots: int,
        key_counts: int,
        sequences: int,
        most_keys: int,
        scale: float,
        soft_cap: float = 0,
        sink_logits: int = 0,
    ) -> None:
        """One query for each sequence. `key_slots` is [sequences, most_keys]; sinks are float32."""
        shape, splits = self.shape, self.shape.splits(sequences, most_keys)
        rows = sequences * shape.heads
        self._attend.launch(
            stream,
            rows // shape.heads_in_block * splits,
            _THREADS,
            *(scratch, queries, cache.keys, cache.values, key_slots, key_counts),
            *(cache.slots, most_keys, shape.heads, shape.kv_heads, splits, scale, soft_cap),
        )
        joined = out, scratch, sink_logits, rows, shape.heads, splits
        self._combine.launch(stream, _blocks(rows * shape.channels), _THREADS, *joined)


def _blocks(threads: int) -> int:
    return -(-threads // _THREADS)

"""Attention on a GPU: our kernel for sequences with one query, and PyTorch's varlen for the rest.

Whatever neither covers goes to the plain backend.
"""

from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from greenroom.backends.hf.attention.metadata import (
    Attention,
    AttentionMetadata,
    LayerCache,
    Scoring,
)
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.fast_paths import FastPaths, assert_agrees, needs_half
from greenroom_kernels import (
    AttentionKernels,
    AttentionShape,
    BorrowedStream,
    CacheAddresses,
    get_device,
)

PAGED, VARLEN = "paged attention", "variable-length attention"


class CudaAttention:
    reads_packed_mask = False
    pages = packs = True  # Whether it may use the kernel, and varlen.

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.metadata = metadata
        lengths = [stop - start for start, stop in pairwise(metadata.query_starts)]
        self._single = [at for at, length in enumerate(lengths) if length == 1]
        self._longer = [at for at, length in enumerate(lengths) if length > 1]
        masks = metadata.mask, metadata.tree_mask, metadata.distance_bias
        self._masked = any(mask is not None for mask in masks)

    def attend(
        self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        metadata, dtype = self.metadata, cache.keys.dtype
        shape = AttentionShape(
            dtype=str(dtype).removeprefix("torch."),
            heads=queries.shape[1],
            kv_heads=len(cache.keys),
            channels=queries.shape[2],
        )
        if self._masked or not shape.supported or queries.dtype != dtype:
            return self._plain.attend(cache, queries, keys, values, scoring)
        if not self.pages:
            self._plain.store(cache, keys, values)
            return self._attend_packed(cache, queries, scoring, self._everyone)
        kernels = _kernels(queries.device.index, shape)
        _store(kernels, cache, keys.to(dtype), values.to(dtype), metadata.slot_mapping)
        if not self._longer:
            return _attend(
                kernels, cache, queries, metadata.key_slots, metadata.key_counts, scoring
            )
        out = self._attend_packed(cache, queries, scoring, self._prompts)
        if self._single:
            tokens, slots, counts = self._decodes
            out[tokens] = _attend(kernels, cache, queries[tokens], slots, counts, scoring)
        return out

    def _attend_packed(
        self, cache: LayerCache, queries: Tensor, scoring: Scoring, members: "_PackedSequences"
    ) -> Tensor:
        """The other sequences get zeros."""
        metadata = self.metadata
        plain_scores = not scoring.soft_cap and scoring.sink_logits is None
        sinks = metadata.window and metadata.sinks
        if not (self.packs and plain_scores and members.all_have_keys) or sinks:
            return members.plain.read(cache, queries, scoring)
        from torch.nn.attention.varlen import varlen_attn

        tokens, slots, query_starts, key_starts = members.tensors
        # In PyTorch 2.11 it needs a KV head for each query head.
        group = queries.shape[1] // len(cache.keys)
        keys, values = (
            part.index_select(1, slots).transpose(0, 1).repeat_interleave(group, 1)
            for part in (cache.keys, cache.values)
        )
        window = ((metadata.window or 0) - 1, 0) if metadata.causal else (-1, -1)
        attended = varlen_attn(
            *(queries[tokens], keys, values, query_starts, key_starts, *members.longest),
            scale=scoring.scale,
            window_size=window,
        )
        assert isinstance(attended, Tensor)
        return queries.new_zeros(queries.shape).index_copy_(0, tokens, attended)

    @cached_property
    def _plain(self) -> TorchAttention:
        return TorchAttention(self.metadata)

    @cached_property
    def _prompts(self) -> "_PackedSequences":
        return _PackedSequences(self.metadata, self._longer)

    @cached_property
    def _everyone(self) -> "_PackedSequences":
        return _PackedSequences(self.metadata, sorted(self._single + self._longer))

    @cached_property
    def _decodes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens of the sequences with one query, their slots and their counts."""
        metadata = self.metadata
        starts = [metadata.query_starts[at] for at in self._single]
        sequences, tokens = _on_device([self._single, starts], metadata.key_slots)
        return tokens, metadata.key_slots[sequences], metadata.key_counts[sequences]


class _PackedSequences:
    """Some of a step's sequences, with their queries and their keys end to end."""

    def __init__(self, metadata: AttentionMetadata, members: list[int]) -> None:
        self._metadata, self._members = metadata, members
        self._spans = [range(*metadata.query_starts[at : at + 2]) for at in members]
        self._counts = [metadata.host_key_counts[at] for at in members]
        self.all_have_keys = all(self._counts)
        self.longest = max(map(len, self._spans)), max(self._counts)

    @cached_property
    def plain(self) -> TorchAttention:
        counts = [0] * len(self._metadata.host_key_counts)
        for at, count in zip(self._members, self._counts):
            counts[at] = count
        return TorchAttention(replace(self._metadata, host_key_counts=counts))

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Their tokens, their keys' slots, and where each sequence starts in those two."""
        table = self._metadata.key_slots
        slots = torch.cat([table[at, :count] for at, count in zip(self._members, self._counts)])
        starts = [list(accumulate(n, initial=0)) for n in (map(len, self._spans), self._counts)]
        query_starts, key_starts = _on_device(starts, table).int()
        tokens = _on_device([[token for span in self._spans for token in span]], table)[0]
        return tokens, slots, query_starts, key_starts


def checked_attention(shape: AttentionShape, device: str, paths: FastPaths) -> type[Attention]:
    """A backend with those fast paths that agree with the plain one on this device."""

    def backend(*, pages: bool, packs: bool) -> type[Attention]:
        return type("CheckedAttention", (CudaAttention,), {"pages": pages, "packs": packs})

    sizes = None if shape.supported else "its heads' size is no multiple of 8, or is above 256"
    compare = partial(_compare, shape, device)
    pages = paths.check(PAGED, partial(compare, backend(pages=True, packs=False)), sizes)
    unsuited = sizes or needs_half(getattr(torch, shape.dtype))
    packs = paths.check(VARLEN, partial(compare, backend(pages=False, packs=True)), unsuited)
    return backend(pages=pages, packs=packs)


def _compare(shape: AttentionShape, device: str, fast: type[Attention]) -> None:
    """On a step with two decodes, one long enough to be split, a prompt, and a later chunk."""
    dice, dtype = torch.Generator().manual_seed(0), getattr(torch, shape.dtype)

    def normal(*sizes: int) -> Tensor:
        return torch.randn(*sizes, generator=dice).to(device, dtype)

    lengths, counts = [1, 1, 9, 5], [150, 2, 9, 40]
    slots = torch.randperm(4 * 150, generator=dice).view(4, -1).to(device)
    metadata = AttentionMetadata(
        key_slots=slots,
        key_counts=torch.tensor(counts, device=device),
        slot_mapping=torch.cat([row[n - new : n] for row, n, new in zip(slots, counts, lengths)]),
        host_key_counts=counts,
        query_starts=list(accumulate(lengths, initial=0)),
        causal=True,
    )
    memory = normal(2, shape.kv_heads, slots.numel(), shape.channels)
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    queries, keys, values = (normal(sum(lengths), count, shape.channels) for count in heads)
    scale = shape.channels**-0.5
    # A window hides none of a lone query's listed keys, so only prompts can show it.
    windowed = replace(metadata, window=150 if getattr(fast, "pages", False) else 7)
    cases = (metadata, Scoring(scale)), (windowed, Scoring(scale))
    for case, scoring in *cases, (metadata, Scoring(scale, 2.0, normal(shape.heads))):
        answer, plain = (
            backend(case).attend(LayerCache(*memory.clone()), queries, keys, values, scoring)
            for backend in (fast, TorchAttention)
        )
        for start, stop in pairwise(metadata.query_starts):
            assert_agrees(answer[start:stop], plain[start:stop], dtype)


@cache
def _kernels(gpu: int, shape: AttentionShape) -> AttentionKernels:
    return AttentionKernels(get_device(gpu), shape)


def _stream(tensor: Tensor) -> BorrowedStream:
    """PyTorch's own, so the kernels keep their place in its order, and in a graph's."""
    gpu = tensor.device.index
    return BorrowedStream(get_device(gpu), torch.cuda.current_stream(gpu).cuda_stream)


def _addresses(cache: LayerCache) -> CacheAddresses:
    return CacheAddresses(cache.keys.data_ptr(), cache.values.data_ptr(), cache.keys.shape[1])


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _store(
    kernels: AttentionKernels, cache: LayerCache, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    if len(slots):
        keys, values, slots = map(_aligned, (keys, values, slots))
        kernels.store(
            _stream(keys),
            _addresses(cache),
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            slot_mapping=slots.data_ptr(),
            tokens=len(slots),
        )


def _attend(
    kernels: AttentionKernels,
    cache: LayerCache,
    queries: Tensor,
    slots: Tensor,
    counts: Tensor,
    scoring: Scoring,
) -> Tensor:
    queries, slots, counts = map(_aligned, (queries, slots, counts))
    sinks = None if scoring.sink_logits is None else scoring.sink_logits.float().contiguous()
    out, (sequences, most_keys) = torch.empty_like(queries), slots.shape
    floats = kernels.shape.scratch_floats(sequences, most_keys)
    scratch = queries.new_empty(floats, dtype=torch.float32)
    kernels.attend(
        _stream(queries),
        _addresses(cache),
        out=out.data_ptr(),
        scratch=scratch.data_ptr(),
        queries=queries.data_ptr(),
        key_slots=slots.data_ptr(),
        key_counts=counts.data_ptr(),
        sequences=sequences,
        most_keys=most_keys,
        scale=scoring.scale,
        soft_cap=scoring.soft_cap or 0,
        sink_logits=0 if sinks is None else sinks.data_ptr(),
    )
    return out


def _on_device(rows: list[list[int]], like: Tensor) -> Tensor:
    return torch.tensor(rows).to(like.device, non_blocking=True)

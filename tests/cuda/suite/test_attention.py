"""The compiled kernels of paged attention, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from raw_memory import download, upload

import greenroom_kernels as gk

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
SHAPES = [
    gk.AttentionShape(dtype="float32", heads=2, kv_heads=2, channels=40),
    gk.AttentionShape(dtype="float16", heads=5, kv_heads=1, channels=128),
    gk.AttentionShape(dtype="bfloat16", heads=4, kv_heads=2, channels=64),
]
SLOTS = 400


def plain(queries, keys, values, scale, soft_cap, sink_logits):
    """For one sequence. Keys and values are [KV heads, keys, channels]."""
    keys, values = (np.repeat(x.astype(float), len(queries) // len(x), 0) for x in (keys, values))
    scores = np.einsum("hc,hkc->hk", queries.astype(float), keys) * scale
    weights = np.exp(soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
    total = weights.sum(1) + (1e-300 if sink_logits is None else np.exp(sink_logits))
    return np.einsum("hk,hkc->hc", weights, values) / total[:, None]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernels_compile(architecture):
    largest = gk.AttentionShape(dtype="bfloat16", heads=8, kv_heads=1, channels=256)
    assert gk.compile_attention(largest, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("counts", "splits", "soft_cap", "sinks"),
    [([1, 0, 17, 70], 1, 0, False), ([333, 2], 5, 0, False), ([130, 0], 2, 3.0, True)],
)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.dtype)
def test_new_keys_are_stored_and_all_are_attended_to(
    device, stream, rng, shape, counts, splits, soft_cap, sinks
):
    def normal(*sizes):
        return rng.normal(size=(*sizes, shape.channels)).astype(DTYPES[shape.dtype])

    sequences, most = len(counts), max(counts)
    assert shape.splits(sequences, most) == splits
    key_slots = np.full((sequences, most), 2**40)  # Any use of the padding is an overrun.
    cache = np.full_like(normal(2, shape.kv_heads, SLOTS), np.nan)  # And of another slot, NaN.
    for row, own in zip(key_slots, np.split(rng.permutation(SLOTS), np.cumsum(counts))):
        row[: len(own)] = own
        cache[:, :, own[:-1]] = normal(2, shape.kv_heads, len(own[:-1]))
    mapping = np.array([row[count - 1] for row, count in zip(key_slots, counts) if count])
    new, queries = normal(2, len(mapping), shape.kv_heads), normal(sequences, shape.heads)
    sink_logits = rng.normal(2, 1, shape.heads).astype(np.float32) if sinks else None

    arrays = *cache, *new, mapping, queries, key_slots, np.array(counts), sink_logits
    held = [None if array is None else upload(stream, array) for array in arrays]
    at = [0 if memory is None else memory.address for memory in held]
    out = gk.allocate_device(device, queries.nbytes)
    scratch = gk.allocate_device(device, 4 * shape.scratch_floats(sequences, most))
    kernels, addresses = gk.AttentionKernels(device, shape), gk.CacheAddresses(*at[:2], SLOTS)
    kernels.store(
        stream, addresses, keys=at[2], values=at[3], slot_mapping=at[4], tokens=len(mapping)
    )
    kernels.attend(
        stream,
        addresses,
        **dict(zip(["queries", "key_slots", "key_counts", "sink_logits"], at[5:])),
        out=out.address,
        scratch=scratch.address,
        sequences=sequences,
        most_keys=most,
        scale=0.2,
        soft_cap=soft_cap,
    )

    cache[:, :, mapping] = new.transpose(0, 2, 1, 3)
    for address, expected in zip(at, cache):
        assert download(stream, address, expected.nbytes).tobytes() == expected.tobytes()
    got = download(stream, out.address, queries.nbytes).view(queries.dtype).reshape(queries.shape)
    for own, query, row, count in zip(got, queries, key_slots, counts):
        expected = plain(query, *cache[:, :, row[:count]], 0.2, soft_cap, sink_logits)
        np.testing.assert_allclose(own.astype(float), expected, atol=TOLERANCES[shape.dtype])

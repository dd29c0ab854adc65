"""Runs a checkpoint of the BERT family through the C kernels."""

import ctypes
import math
import threading
from pathlib import Path

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from greenroom.backends.encoder import head
from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.native.architecture import Architecture
from greenroom.backends.encoder.native.weights import (
    Matrix,
    MatrixPacker,
    aligned,
    padded,
    round_up,
)
from greenroom.backends.hf.native.library import KernelLibrary
from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_runtime.tensors.host import Array

ENCODER_KERNELS = KernelLibrary(
    Path(__file__).with_name("encoder.c"),
    {"activation_terms": "i", "measure": "ppp", "encode": "pp", "pool": "pppiip"},
)

_PART_WIDTH = 384  # Of the feed-forward layer. A panel of such weights fits the first-level cache.
_MOST_THREADS = 8  # For one batch. More would mostly wait for each other.
# Where an activation's bump is lost in the products' rounding.
_REACH = {"int16": 4.6, "float32": 5.6}
# An error's length, over the vector's. One of 0.014 would be a cosine of 0.9999.
_TOLERANCE = {"int16": 0.014, "float32": 0.001}


class CNetwork(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("word", "position", "token_type", "norms")),
        *((name, ctypes.c_void_p) for name in ("matrices", "activation", "bias")),
        *((name, ctypes.c_int64) for name in ("longest", "layers", "hidden", "width", "heads")),
        *((name, ctypes.c_int64) for name in ("head_width", "parts", "padding_id")),
        ("epsilon", ctypes.c_double),
    )


class CBatch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("ids", "types", "starts")),
        *((name, ctypes.c_int64) for name in ("texts", "first_only", "threads")),
        ("running", ctypes.c_void_p),
        ("most_threads", ctypes.c_int64),
        ("memory", ctypes.c_void_p),
    )


class NativeNetwork:
    """Batches may run on several threads at once. Between them they use `threads` cores."""

    def __init__(self, checkpoint: EncoderCheckpoint, dtype: str, threads: int) -> None:
        self._kernels, model = ENCODER_KERNELS.load(), Architecture(checkpoint)
        self._threads = threads
        self._running, self._lock = ctypes.c_int64(0), threading.Lock()
        self._local = threading.local()
        self._pooling = checkpoint.pooling or ("cls",)
        self._table_rows = model.table_rows
        # First, so that the tables it reads are gone before ours are made.
        example = np.array(checkpoint.example, np.int32)
        self._check_tokens(example, example * 0, [len(example)], model.longest)
        expected = model.forward(example).mean(axis=0)
        self._pack(model, dtype)
        self._layers = model.classifier() if checkpoint.task == "sequence-classification" else []
        model.check_all_read()
        counts = np.array([len(example)])
        error = self._pooled(example, example * 0, counts, counts * 0, ("mean",))[0] - expected
        if not (share := np.linalg.norm(error) / np.linalg.norm(expected)) <= _TOLERANCE[dtype]:
            remedy = 'dtype="float32"' if dtype == "int16" else 'backend="torch"'
            raise ConfigError(
                f"In {dtype}, the native kernels' answer for {checkpoint.files.source!r} is off by "
                f"{share:.2%}, where {_TOLERANCE[dtype]:.1%} is allowed. Load it with {remedy}."
            )

    def run(self, ids: Array, types: Array, lengths: Array, unpooled: Array) -> Array:
        """One float32 row for each text of a packed batch."""
        ids, types = np.ascontiguousarray(ids, np.int32), np.ascontiguousarray(types, np.int32)
        self._check_tokens(ids, types, lengths.tolist(), self._net.longest)
        rows = self._pooled(ids, types, lengths, unpooled, self._pooling)
        for layer in self._layers:
            rows = layer(rows)
        return rows

    def _check_tokens(self, ids: Array, types: Array, lengths: list[int], longest: int) -> None:
        """C trusts every index."""
        type_count = self._table_rows["token_type"]
        if not (
            sum(lengths) == len(ids) == len(types)
            and 0 < min(lengths) <= max(lengths) <= longest
            and ids.view(np.uint32).max() < self._table_rows["word"]
            and (not type_count or types.view(np.uint32).max() < type_count)
        ):
            raise InvalidRequest("The tokenizer gave tokens that the model has no embeddings for.")

    def _pooled(
        self, ids: Array, types: Array, lengths: Array, unpooled: Array, modes: tuple[str, ...]
    ) -> Array:
        net, kernels = self._net, self._kernels
        starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        batch = CBatch(
            ids.ctypes.data,
            types.ctypes.data,
            starts.ctypes.data,
            len(lengths),
            modes == ("cls",) and not unpooled.any(),
            self._threads,
            ctypes.addressof(self._running),
            min(self._threads, _MOST_THREADS),
        )
        both = ctypes.byref(net), ctypes.byref(batch)
        kernels.measure(*both, ctypes.byref(size := ctypes.c_int64()))
        # Kept for the next batch, since fresh pages would cost a tenth of this one.
        if len(getattr(self._local, "memory", ())) < size.value:
            self._local.memory = aligned(size.value)
        batch.memory = self._local.memory.ctypes.data
        with self._lock:
            self._running.value += 1
        kernels.encode(*both)
        with self._lock:
            self._running.value -= 1
        pooled = np.empty((len(modes), len(lengths), net.width), np.float32)
        for mode, out in zip(modes, pooled):
            weights = head.pooling_weights(mode, lengths, unpooled)
            kernels.pool(
                *both, weights.ctypes.data, weights.shape[1], mode == "max", out.ctypes.data
            )
        return np.concatenate(pooled[..., : net.hidden], axis=1)

    def _pack(self, model: Architecture, dtype: str) -> None:
        """Make the `Network` of encoder.c."""
        panel, parts = self._kernels.panel_width(), math.ceil(model.inner / _PART_WIDTH)
        part_width = round_up(math.ceil(model.inner / parts), 2 * panel)
        self._net = net = CNetwork(
            longest=model.longest,
            layers=model.layers,
            hidden=model.hidden,
            width=round_up(model.hidden, 2 * panel),
            heads=model.heads,
            head_width=round_up(model.hidden // model.heads, panel * (1 + model.heads % 2)),
            parts=parts,
            padding_id=model.padding_id,
            epsilon=model.epsilon,
        )
        size = net.layers * net.width * (4 * net.heads * net.head_width + 2 * parts * part_width)
        self._packer = packer = MatrixPacker(size, panel, dtype == "int16")
        for name, rows in model.table_rows.items():
            if rows:
                setattr(net, name, packer.keep(padded(model.table(name), rows, net.width)))
        for layer in range(net.layers):
            self._pack_attention(model.attention(layer))
            self._pack_feed_forward(model.feed_forward(layer), parts * part_width)
        self._matrices = (Matrix * len(packer.matrices))(*packer.matrices)
        net.matrices = ctypes.addressof(self._matrices)
        norms = map(model.norm, range(1 + 2 * net.layers))
        vectors = [vector for norm in norms for vector in (norm.weight, norm.bias)]
        net.norms = packer.keep(padded(np.stack(vectors), len(vectors), net.width))
        reach, terms = _REACH[dtype], self._kernels.activation_terms(dtype == "int16")
        bump = Chebyshev.interpolate(lambda t: model.bump((t + 1) * reach / 2), terms - 1)
        fitted = padded(bump.convert(kind=Polynomial).coef, terms)
        net.activation = packer.keep(padded(np.array([reach, *fitted[::-1]]), 32))
        if (bias := model.attention_bias(range(-net.longest, net.longest + panel))) is not None:
            net.bias = packer.keep(bias / math.log(2))

    def _pack_attention(self, linears: list[tuple[Array, Array]]) -> None:
        net = self._net
        size, shape = net.hidden // net.heads, (net.heads, net.head_width)
        weights, biases = [], []
        for (weight, bias), scale in zip(linears, (1 / math.sqrt(size) / math.log(2), 1, 1)):
            weights.append(padded(weight.reshape(net.heads, size, -1), *shape, net.width) * scale)
            biases.append(padded(bias.reshape(net.heads, size), *shape) * scale)
        self._packer.add(np.concatenate(weights).reshape(-1, net.width), np.concatenate(biases))
        weight, bias = linears[-1]
        weight = padded(weight.reshape(-1, net.heads, size), net.width, *shape)
        self._packer.add(weight.reshape(net.width, -1), padded(bias, net.width))

    def _pack_feed_forward(self, linears: list[tuple[Array, Array]], inner: int) -> None:
        net, ((up, up_bias), (down, down_bias)) = self._net, linears
        weights, biases = padded(up, inner, net.width), padded(up_bias, inner)
        for part in zip(np.split(weights, net.parts), np.split(biases, net.parts)):
            self._packer.add(*part)
        for index, own in enumerate(np.split(padded(down, net.width, inner), net.parts, axis=1)):
            self._packer.add(np.ascontiguousarray(own), padded(down_bias, net.width) * (index == 0))

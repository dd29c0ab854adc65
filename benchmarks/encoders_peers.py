"""The peers of encoders.py. Each is a function from texts to their mean-pooled vectors.

Converted models, and the reference's vectors, are kept in greenroom's cache folder.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import harness  # noqa: F401

# isort: split
import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from greenroom.backends.hf.native.library import cache_folder

MAX_TOKENS = 256
BATCH_TOKENS = 256  # Within noise of the best, from 128 to 2,048, for both runtimes.

Embed = Callable[[list[str]], np.ndarray]


def kept(name: str, file: str) -> Path:
    (folder := cache_folder() / "benchmarks" / name).mkdir(parents=True, exist_ok=True)
    return folder / file


def reference(name: str, items: list[str]) -> np.ndarray:
    path = kept(name, f"{hashlib.sha256(repr(items).encode()).hexdigest()}.npy")
    if not path.exists():
        np.save(path, SentenceTransformer(name, device="cpu").encode(items, batch_size=4))
    vectors = np.load(path).astype(float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@cache
def _tokenizer(name: str):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    longest = MAX_TOKENS if name.startswith("sentence-transformers/") else 512
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.enable_truncation(longest)
    return tokenizer.backend_tokenizer


def tokenize(name: str, items: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in _tokenizer(name).encode_batch_fast(items)]


def _in_batches(name: str, forward: Callable, workers: int, lone: bool) -> Embed:
    """`forward` takes rows of tokens and their mask, and gives each token's state."""
    pool = ThreadPoolExecutor(workers)

    def pooled(rows: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        return np.einsum("bti,bt->bi", forward(rows, mask), mask.astype(np.float32))

    def embed(items: list[str]) -> np.ndarray:
        if lone:
            return np.concatenate([pooled(tokenize(name, [item])) for item in items])
        rows, batches = tokenize(name, items), [[]]
        order = np.argsort([-len(row) for row in rows])
        for index in order:
            if batches[-1] and (len(batches[-1]) + 1) * len(batches[-1][0]) > BATCH_TOKENS:
                batches.append([])
            batches[-1].append(rows[index])
        return np.concatenate(list(pool.map(pooled, batches)))[np.argsort(order)]

    return embed


def _onnx_file(name: str, kind: str) -> Path:
    """A session fuses it. The offline optimizer's Attention operator is slower on a CPU."""
    from onnxruntime.quantization import quantize_dynamic

    if (path := kept(name, f"{kind}.onnx")).exists():
        return path
    if kind == "int8":
        quantize_dynamic(_onnx_file(name, "float32"), path, per_channel=True, reduce_range=True)
        return path

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.model(ids, mask, torch.zeros_like(ids)).last_hidden_state

    names, example = ["ids", "mask"], (torch.ones(2, 8).long(), torch.ones(2, 8).long())
    axes = {own: {0: "batch", 1: "tokens"} for own in names}
    torch.onnx.export(
        States().eval(), example, path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    return path


def onnx_runtime(kind: str, name: str, cores: int, lone: bool) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores if lone else 1
    session = onnxruntime.InferenceSession(_onnx_file(name, kind), options)

    def forward(rows: list[list[int]], mask: np.ndarray) -> np.ndarray:
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return session.run(None, {"ids": ids, "mask": mask.astype(np.int64)})[0]

    return _in_batches(name, forward, cores, lone)


def ctranslate(kind: str, name: str, cores: int, lone: bool) -> Embed:
    import ctranslate2

    if not (folder := kept(name, "ctranslate2")).exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder))
    workers, threads = (1, cores) if lone else (cores, 1)
    encoder = ctranslate2.Encoder(
        str(folder), compute_type=kind, inter_threads=workers, intra_threads=threads
    )
    return _in_batches(
        name, lambda rows, _: np.array(encoder.forward_batch(rows).last_hidden_state), cores, lone
    )


def sentence_transformers(name: str, cores: int, lone: bool) -> Embed:
    torch.set_num_threads(cores)
    return partial(SentenceTransformer(name, device="cpu").encode, batch_size=1 if lone else 16)


PEERS: dict[str, Callable[[str, int, bool], Embed]] = {
    "ONNX Runtime float32": partial(onnx_runtime, "float32"),
    "CTranslate2 float32": partial(ctranslate, "float32"),
    "ONNX Runtime int8": partial(onnx_runtime, "int8"),
    "CTranslate2 int8": partial(ctranslate, "int8"),
    "sentence-transformers": sentence_transformers,
}

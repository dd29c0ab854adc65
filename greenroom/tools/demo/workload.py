"""The demo's model and sentences, and a closed-loop load that embeds them."""

import asyncio
import os
import random
from importlib.resources import files
from time import perf_counter, process_time
from typing import Any

import numpy as np
from msgspec import Struct

import greenroom as gr
from greenroom.observe.stats import ModelStats
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"  # The same model, for gr.Embedder.
MAX_BATCH_SIZE = 32
MAX_TOKENS = 256

Tokens = dict[str, Array]

NO_BATCHING, FIRST_COME, BY_LENGTH = "no batching", "first-come batches", "grouped by length"
SCHEDULERS: dict[str, Any] = {
    NO_BATCHING: False,
    FIRST_COME: gr.DynamicBatching(group_by_length=False, max_padding=1),
    # On a CPU a padded token costs as much as a real one, so allow fewer than the default 10%.
    BY_LENGTH: gr.DynamicBatching(max_padding=0.05),
}


class Measured(Struct, frozen=True):
    embeddings: Array
    latencies: Array
    seconds: float
    cpu_seconds: float
    stats: ModelStats

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def latency_ms(self, percentile: float) -> float:
        return float(np.percentile(self.latencies, percentile)) * 1e3


class DownloadError(gr.Error):
    """A file of the model is neither in the cache nor to be had from the hub."""


def fetch(filename: str) -> str:
    """The path of one of the model's files. The first call downloads it, showing progress."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.
    hub = require("huggingface_hub", extra="demo", needed_for="The demo")
    if isinstance(cached := hub.try_to_load_from_cache(REPOSITORY, filename), str):
        return cached
    try:
        return str(hub.hf_hub_download(REPOSITORY, filename))
    except Exception as error:
        raise DownloadError(
            f"Could not download {filename} of {REPOSITORY} from huggingface.co: {error}\n"
            "Check the connection, or set HF_HOME to a cache that holds the model."
        ) from error


def sentences(count: int) -> list[str]:
    """The same shuffle every time, going through the file again if it is too short."""
    lines = files("greenroom.tools.demo").joinpath("sentences.txt").read_text("utf-8").splitlines()
    shuffler, drawn = random.Random(0), list[str]()
    while len(drawn) < count:
        drawn += shuffler.sample(lines, len(lines))
    return drawn[:count]


def tokenize(texts: list[str]) -> list[Tokens]:
    tokenizers = require("tokenizers", extra="demo", needed_for="The demo")
    tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
    tokenizer.no_padding()  # The file asks for 128 tokens always. Padding is the engine's job.
    tokenizer.enable_truncation(MAX_TOKENS)
    return [as_request(tokenizer.encode(text).ids) for text in texts]


def as_request(token_ids: list[int]) -> Tokens:
    ids = np.array([token_ids], np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def config(scheduler: str, instances: int) -> gr.ModelConfig:
    """The adapter reads the other inputs, and the output, from the graph."""
    return gr.ModelConfig(
        max_batch_size=MAX_BATCH_SIZE,
        inputs=[gr.Input("input_ids", "INT64", [-1], pad_value=0)],
        dynamic_batching=SCHEDULERS[scheduler],
        instance_group=[gr.InstanceGroup(count=instances)],
        model_warmup=[gr.Warmup(as_request([0] * 32), count=2)],
    )


async def embed_all(
    engine: gr.Engine, model: gr.ModelHandle | gr.EmbedderHandle, requests: list[Any], callers: int
) -> Measured:
    """Each caller sends its next sentence as soon as it has the answer to its last.

    The requests are tokens for the ONNX graph, and texts for an embedder.
    """
    embeddings: dict[int, Array] = {}
    latencies = np.empty(len(requests))
    unsent = iter(enumerate(requests))

    async def caller() -> None:
        for index, request in unsent:
            sent = perf_counter()
            embeddings[index] = await _embed(model, request, request_id(model.name, index))
            latencies[index] = perf_counter() - sent

    began, cpu_began = perf_counter(), process_time()
    await asyncio.gather(*(caller() for _ in range(callers)))
    seconds, cpu_seconds = perf_counter() - began, process_time() - cpu_began
    pooled = np.stack([embeddings[index] for index in range(len(requests))])
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    return Measured(pooled, latencies, seconds, cpu_seconds, engine.stats().models[model.name])


async def _embed(model: gr.ModelHandle | gr.EmbedderHandle, request: Any, name: str) -> Any:
    if isinstance(model, gr.EmbedderHandle):
        return await model.embed(request, request_id=name)
    # The engine has trimmed the padding, so a plain mean pools the right tokens.
    return (await model.infer(request, request_id=name))["last_hidden_state"][0].mean(axis=0)


def request_id(model_name: str, index: int) -> str:
    return f"{model_name}-{index}"

"""`greenroom demo --dashboard`: all three schedulers under a load that rises and falls."""

import asyncio
import dataclasses
import math
import random
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

import numpy as np

import greenroom as gr
from greenroom.dashboard import dashboard_app
from greenroom.dashboard.server import serve
from greenroom.tools.demo import workload
from greenroom.tools.demo.show import new_loop
from greenroom_runtime.extras import require

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WAVE_SECONDS = 20
_FEATURES, _HIDDEN, _FRAMES = 40, 192, 40
_INSTRUCTION = "You are a careful editor. Repeat the user's text exactly, and then shorten it."

Visit = Callable[[int], Awaitable[object]]
Load = Callable[[], Coroutine[Any, Any, None]]


def show_dashboard(listener: socket.socket) -> int:
    print(f"Fetching {workload.REPOSITORY} (90 MB, on the first run only).", flush=True)
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(_run(listener, workload.fetch("onnx/model.onnx"), workload.sentences(100)))
    except gr.Error as error:
        print(error, file=sys.stderr)
        return 1
    return 0


async def _run(listener: socket.socket, path: str, texts: list[str]) -> None:
    async with gr.Engine() as engine:
        loads = [await _embed(engine, path, texts), await _listen(engine)]
        try:
            require("transformers", extra="llm", needed_for="The demo's language model")
            loads.append(await _chat(engine, texts))
        except ImportError as error:
            print(f"{error} Going on without it.", file=sys.stderr)
        loads.append(await _count_words(engine, texts))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(load()) for load in loads]
            await serve(dashboard_app(engine), listener)
            for task in tasks:
                task.cancel()


async def _visitors(visit: Visit, per_second: float, at_most: int) -> None:
    """Random arrivals at a rate that swings. `at_most` keeps a slow machine from drowning."""
    room = asyncio.Semaphore(at_most)

    async def one(number: int) -> None:
        try:
            await visit(number)
        except (gr.InvalidRequest, gr.QueueFull, gr.QueueTimeout):
            pass  # They are part of the show.
        finally:
            room.release()

    async with asyncio.TaskGroup() as group:
        for number in count(1):
            await room.acquire()
            group.create_task(one(number))
            swing = 1 + 0.6 * math.sin(monotonic() * 2 * math.pi / _WAVE_SECONDS)
            await asyncio.sleep(random.expovariate(per_second * swing))


async def _embed(engine: gr.Engine, path: str, texts: list[str]) -> Load:
    """Dynamic batching: documents of a few sentences, some of which have been seen before."""
    config = dataclasses.replace(
        workload.config(workload.BY_LENGTH, instances=2),
        max_batch_size=6,
        dynamic_batching=gr.DynamicBatching(max_padding=0.25),
        response_cache=gr.ResponseCache(max_bytes=2**18),
    )
    model = await engine.load("embed", gr.OnnxModel(path, threads=1), config)
    requests = sorted(workload.tokenize(texts), key=lambda tokens: tokens["input_ids"].size)[:80]

    async def document(number: int) -> None:
        sentences = random.sample(requests, random.randint(1, 14))
        if number % 60 == 10:
            sentences.append({"input_ids": np.zeros((1, 4), np.float32)})  # A caller's mistake.
        calls = (
            model.infer(tokens, request_id=f"doc-{number}.{index}", queue_timeout=2)
            for index, tokens in enumerate(sentences)
        )
        await asyncio.gather(*calls)

    return partial(_visitors, document, per_second=7, at_most=8)


async def _listen(engine: gr.Engine) -> Load:
    """Sequences: a recurrent network with random weights follows streams of sound."""
    generator = np.random.default_rng(0)
    weights = generator.normal(0, 0.05, (_FEATURES + _HIDDEN, _HIDDEN)).astype(np.float32)

    def follow(batch: gr.Batch) -> dict[str, Any]:
        hidden = batch["hidden"]
        for frame in batch["frames"].swapaxes(0, 1):
            hidden = np.tanh(np.einsum("bi,io->bo", np.hstack([frame, hidden]), weights))
        return {"speech": hidden[:, :1], "next_hidden": hidden}

    config = gr.ModelConfig(
        max_batch_size=12,
        inputs=[gr.Input("frames", "FP32", [_FRAMES, _FEATURES])],
        outputs=[gr.Output("speech", "FP32", [1])],
        sequence_batching=gr.SequenceBatching(
            oldest=gr.Oldest(
                max_candidate_sequences=12, preferred_batch_size=[4], max_queue_delay=0.02
            ),
            state=[gr.State("hidden", "next_hidden", "FP32", [_HIDDEN])],
        ),
        instance_group=[gr.InstanceGroup(count=2)],
    )
    model = await engine.load("listen", follow, config)
    chunk = {"frames": generator.normal(size=(1, _FRAMES, _FEATURES)).astype(np.float32)}

    async def call(number: int) -> None:
        async with model.sequence() as stream:
            for _ in range(random.randint(10, 50)):
                await stream.infer(chunk)
                await asyncio.sleep(random.uniform(0.03, 0.07))
            await stream.infer(chunk, end=True)

    return partial(_visitors, call, per_second=8, at_most=30)


async def _chat(engine: gr.Engine, texts: list[str]) -> Load:
    """Generation: every prompt starts alike, and drafts come from the text so far."""
    print(f"Fetching {LANGUAGE_MODEL} (270 MB, on the first run only).", flush=True)
    source = gr.LLM(
        LANGUAGE_MODEL,
        threads=1,
        max_batch_size=4,
        max_num_tokens=64,
        max_seq_len=512,
        kv_cache=gr.KVCache(max_tokens=2048, tokens_per_block=16),
        speculative=gr.Lookahead(),
    )
    llm = await engine.load("chat", source)
    short = sorted(texts, key=len)[:50]

    async def ask(number: int) -> None:
        messages = [
            {"role": "system", "content": _INSTRUCTION},
            {"role": "user", "content": random.choice(short)},
        ]
        sampling = gr.Sampling(max_new_tokens=random.randint(8, 32), temperature=0)
        await llm.generate(messages, sampling, request_id=f"chat-{number}")

    return partial(_visitors, ask, per_second=2, at_most=6)


async def _count_words(engine: gr.Engine, texts: list[str]) -> Load:
    """A mistake for the findings to catch: a delay, and one caller who never has company."""

    @gr.batched(max_batch_size=16, max_queue_delay=0.025)
    def count_words(batch: list[str]) -> list[int]:
        return [len(text.split()) for text in batch]

    await engine.load("count-words", count_words)
    return partial(_visitors, lambda _: count_words(random.choice(texts)), 20, at_most=1)

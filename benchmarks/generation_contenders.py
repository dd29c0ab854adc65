"""One contender of generation.py. It reads lists of requests, and prints what it measured."""

import asyncio
import gc
import json
import os
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",  # Or it finds its own address by way of a public one.
    GLOO_SOCKET_IFNAME="lo",
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = "figures: "
STEP_TOKENS = 512
CACHE_TOKENS = 8192
CORES = sorted(os.sched_getaffinity(0))


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def greenroom(dtype, backend="auto"):
    import transformers.models.llama.modeling_llama  # noqa: F401 - not part of the memory measured

    import greenroom as gr
    from greenroom.backends.llm import runner as model_runner

    resolving, collections = [0.0], []
    gc.callbacks.append(lambda *_: collections.append(time.perf_counter()))

    class TimedStep(model_runner.PagedContext):
        """Finding slots from block tables is buffer building, though it runs inside the model."""

        def __init__(self, *args):
            start = time.perf_counter()
            super().__init__(*args)
            resolving[0] += time.perf_counter() - start

    async def watch_loop(stalls, turns):
        """How late the loop is, whatever the cause, and how long its own work takes."""
        while True:
            start, worked = time.perf_counter(), time.thread_time()
            await asyncio.sleep(0.005)
            stalls.append(time.perf_counter() - start - 0.005)
            turns.append(time.thread_time() - worked)

    async def run(requests):
        stalls, turns, start = [0.0], [0.0], time.perf_counter()
        collections[:] = 0.0, 0.0
        watcher = asyncio.create_task(watch_loop(stalls, turns))
        before = engine.stats().models["m"].compute_seconds - resolving[0]
        sampling = partial(gr.Sampling, temperature=0, ignore_eos=True)
        calls = (llm.generate(prompt, sampling(max_new_tokens=n)) for prompt, n in requests)
        results = await asyncio.gather(*calls)
        in_model = engine.stats().models["m"].compute_seconds - resolving[0] - before
        watcher.cancel()
        return {
            "outputs": [result.token_ids for result in results],
            "scheduling %": 100 * (1 - in_model / (time.perf_counter() - start)),
            "longest turn ms": 1000 * max(turns),
            "longest GC ms": 1000 * max(b - a for a, b in zip(collections[::2], collections[1::2])),
            "p99 stall ms": 1000 * sorted(stalls)[len(stalls) * 99 // 100],
            "longest stall ms": 1000 * max(stalls),
            "memory MB": resident_megabytes() - empty,
        }

    model_runner.PagedContext, empty = TimedStep, resident_megabytes()
    cache = gr.KVCache(max_tokens=CACHE_TOKENS, reuse_prefixes=False)
    options = {"dtype": dtype, "backend": backend, "threads": len(CORES), "kv_cache": cache}
    with asyncio.Runner() as runner:
        runner.run((engine := gr.Engine()).start())
        llm = runner.run(engine.load("m", gr.LLM(MODEL, max_num_tokens=STEP_TOKENS, **options)))
        yield lambda requests: runner.run(run(requests))
        runner.run(engine.aclose())


def load_model(dtype):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(len(CORES))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False)


@contextmanager
def padded(dtype):
    import torch

    model = load_model(dtype)

    @torch.inference_mode()
    def run(requests):
        width = max(len(prompt) for prompt, _ in requests)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in requests])
        rows = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(count for _, count in requests),
            do_sample=False,
        )
        return {"outputs": [row[width : width + n] for row, (_, n) in zip(rows.tolist(), requests)]}

    yield run


@contextmanager
def continuous(dtype):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    def run(requests):
        ids = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in requests]
        results = [manager.get_result(timeout=600) for _ in ids]
        outputs = {result.request_id: result.generated_tokens for result in results}
        return {"outputs": [outputs[request] for request in ids]}

    with load_model(dtype).continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=96),
        continuous_batching_config=ContinuousBatchingConfig(
            page_size=32, num_blocks=512, max_batch_tokens=STEP_TOKENS, allow_block_sharing=False
        ),
    ) as manager:
        yield run


@contextmanager
def vllm(dtype):
    """In its default, compiled mode. Left to itself, it would keep one core back."""
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, CORES)))
    from vllm import LLM, SamplingParams

    engine = LLM(
        MODEL,
        dtype=dtype,
        max_model_len=512,
        max_num_seqs=32,
        max_num_batched_tokens=STEP_TOKENS,
        enable_prefix_caching=False,
    )

    def run(requests):
        results = engine.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests],
            [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests],
            use_tqdm=False,
        )
        return {"outputs": [list(result.outputs[0].token_ids) for result in results]}

    yield run


CONTENDERS = {
    "greenroom": greenroom,
    "greenroom-torch": partial(greenroom, backend="torch"),
    "transformers-padded": padded,
    "transformers-continuous": continuous,
    "vllm": vllm,
}

if __name__ == "__main__":
    with CONTENDERS[sys.argv[1]](sys.argv[2]) as contender:
        for line in sys.stdin:
            asked, started = json.loads(line), time.perf_counter()
            figures = contender(asked)
            figures["seconds"] = time.perf_counter() - started
            print(f"\n{REPLY}{json.dumps(figures)}", flush=True)

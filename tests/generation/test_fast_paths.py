"""A GPU's fast paths, emulated on a CPU, give transformers' tokens or are left out."""

import asyncio

import pytest
import torch
import transformers as tf

import emulated_gpu
import greenroom as gr
from generation.scripted import greedy
from generation.tiny import LLAMA, build, generate, loaded, prompts
from greenroom.backends.llm.model import LanguageModel

SMALL = LLAMA | {"num_hidden_layers": 2, "head_dim": 16, "eos_token_id": None}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SMALL),
    "windows": lambda: tf.Qwen2Config(
        **SMALL, use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "soft cap": lambda: tf.Gemma2Config(**SMALL, sliding_window=9, attn_logit_softcapping=2.0),
    "experts": lambda: tf.MixtralConfig(**SMALL, num_local_experts=3),
}
CACHE = {"max_tokens": 64, "tokens_per_block": 4}
PAGED, VARLEN, GRAPHS = "paged attention", "variable-length attention", "CUDA graphs"


def used(engine):
    return {name for name, why in engine.stats().models["m"].fast_paths.items() if why == "used"}


@pytest.mark.parametrize("family", CONFIGS)
async def test_requests_that_come_go_and_are_preempted_get_transformers_tokens(
    gpu, family, tmp_path
):
    model = build(CONFIGS[family](), tmp_path)
    model.set_attn_implementation("eager")
    calls = list(zip(prompts(13, 1, 6, 3, 9), [14, 9, 3, 17, 6], [1, 1, 2, 1, 1]))
    async with loaded(tmp_path, cache=CACHE, max_num_tokens=8, max_batch_size=4) as (engine, llm):
        results = await asyncio.gather(
            *(llm.generate(prompt, greedy(n, beam_width=beams)) for prompt, n, beams in calls)
        )
        assert used(engine) >= {PAGED} | ({GRAPHS} if family != "experts" else set())
    for (prompt, count, beams), result in zip(calls, results):
        assert [beam.token_ids for beam in result.beams] == generate(model, prompt, count, beams)
    assert gpu["attend"] and (gpu["replay"] > 10 or family == "experts")


async def test_each_decode_but_the_first_was_launched_before_it_was_asked_for(
    gpu, tmp_path, monkeypatch
):
    build(CONFIGS["llama"](), tmp_path)
    replays, execute = [], LanguageModel.execute

    def counted(self, step):
        outputs = execute(self, step)
        replays.append(gpu["replay"])
        return outputs

    sampling = gr.Sampling(max_new_tokens=11, seed=3, logprobs=True)
    async with loaded(tmp_path, cache=CACHE, backend="torch") as (engine, llm):
        plain = await asyncio.gather(*(llm.generate(p, sampling) for p in prompts(2, 3, 4)))
        assert not used(engine) and not gpu
    monkeypatch.setattr(LanguageModel, "execute", counted)
    async with loaded(tmp_path, cache=CACHE) as (engine, llm):
        replays.clear(), gpu.clear()
        fast = await asyncio.gather(*(llm.generate(p, sampling) for p in prompts(2, 3, 4)))
    # The prompts; a step and the one after it; then only the one after, until the last.
    assert replays == [0, *range(2, 11), 10] and gpu["capture"] == 1
    for ours, theirs in zip(fast, plain):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


async def test_a_short_request_goes_on_in_a_narrower_graph_when_a_long_one_ends(
    gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr("greenroom.backends.llm.graphs._LEAST_KEYS", 16)
    model, calls = build(CONFIGS["llama"](), tmp_path), list(zip(prompts(30, 2), [3, 8]))
    async with loaded(tmp_path, cache=CACHE) as (_, llm):
        results = await asyncio.gather(*(llm.generate(p, greedy(n)) for p, n in calls))
    assert [[r.token_ids] for r in results] == [generate(model, p, n) for p, n in calls]


async def test_prompts_in_half_precision_go_through_varlen(gpu, tmp_path):
    build(CONFIGS["windows"](), tmp_path)
    sampling, scores = greedy(1, prompt_logprobs=True), []
    for backend in "torch", "auto":
        options = {"dtype": "float16", "max_num_tokens": 8, "backend": backend}
        async with loaded(tmp_path, cache=CACHE, **options) as (engine, llm):
            gpu.clear()
            results = await asyncio.gather(*(llm.generate(p, sampling) for p in prompts(20, 5)))
            scores.append([score for result in results for score in result.prompt_logprobs[1:]])
            paths = used(engine)
    assert paths == {PAGED, VARLEN, GRAPHS} and gpu["varlen"] >= 6
    assert scores[1] == pytest.approx(scores[0], abs=0.05)


def wrong_kernel(monkeypatch):
    launch = emulated_gpu.Kernel.launch

    def halved(self, stream, blocks, threads, *arguments):
        scale = [arguments[-2] / 2, arguments[-1]] if self.name == "attend" else arguments[-2:]
        launch(self, stream, blocks, threads, *arguments[:-2], *scale)

    monkeypatch.setattr(emulated_gpu.Kernel, "launch", halved)


def stale_graph(monkeypatch):
    monkeypatch.setattr(emulated_gpu.Graph, "replay", lambda self: None)


def no_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", None)


@pytest.mark.parametrize(
    ("fault", "path", "why"),
    [
        (wrong_kernel, PAGED, "off by"),
        (stale_graph, GRAPHS, "off by"),
        (no_capture, GRAPHS, "Type"),
    ],
)
async def test_a_path_that_differs_or_fails_is_not_used(
    gpu, fault, path, why, tmp_path, monkeypatch, caplog
):
    model, (prompt,) = build(CONFIGS["llama"](), tmp_path), prompts(5)
    fault(monkeypatch)
    async with loaded(tmp_path, cache=CACHE) as (engine, llm):
        assert [(await llm.generate(prompt, greedy(6))).token_ids] == generate(model, prompt, 6)
        assert why in engine.stats().models["m"].fast_paths[path]
    assert f"does not use {path}" in caplog.text


async def test_a_size_that_cannot_be_captured_later_runs_plainly(gpu, tmp_path, monkeypatch):
    model, streams = build(CONFIGS["llama"](), tmp_path), set()
    end, prepare = emulated_gpu.Graph.capture_end, LanguageModel.prepare

    def spoiled(self):
        end(self)
        raise RuntimeError("a previous error during capture")

    def noted(self, buffers):
        streams.add(torch.cuda.current_stream())
        return prepare(self, buffers)

    async with loaded(tmp_path, cache=CACHE) as (engine, llm):
        monkeypatch.setattr(emulated_gpu.Graph, "capture_end", spoiled)
        monkeypatch.setattr(LanguageModel, "prepare", noted)
        results = await asyncio.gather(*(llm.generate(p, greedy(5)) for p in prompts(2, 3)))
        assert "previous error" in engine.stats().models["m"].fast_paths[f"{GRAPHS} of more sizes"]
    assert streams == {emulated_gpu.DEFAULT_STREAM}  # Uploads wait for no other.
    assert [[r.token_ids] for r in results] == [generate(model, p, 5) for p in prompts(2, 3)]

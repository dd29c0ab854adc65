"""The C kernels against PyTorch, at every vector width, and life without a compiler."""

import asyncio
import itertools
import logging

import numpy as np
import pytest
import torch

import greenroom as gr
from generation.scripted import greedy
from generation.tiny import CONFIGS, build, generate, loaded, prompts
from greenroom.backends.hf.attention.metadata import AttentionMetadata, LayerCache, Scoring
from greenroom.backends.hf.attention.native import NativeAttention
from greenroom.backends.hf.attention.pytorch import TorchAttention
from greenroom.backends.hf.layers.low_rank import AdapterTarget, LoraWeights, StepAdapters
from greenroom.backends.hf.layers.panels import PanelLinear
from greenroom.backends.hf.layers.quantization import QuantizedWeight, quantize
from greenroom.backends.hf.native import DECODER_KERNELS


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    """The widths of NEON, AVX2 and AVX-512. The compiler makes each from whatever this CPU has."""
    monkeypatch.setenv("CC", f"cc -DLANES={request.param}")
    assert DECODER_KERNELS.load().vector_lanes() == request.param
    torch.manual_seed(0)


@pytest.mark.parametrize("form", [torch.float32, torch.bfloat16, torch.float16, 8, 4], ids=str)
def test_linear_layers(lanes, form):
    shapes = (0, 8, 8), (1, 1, 1), (4, 96, 20), (5, 33, 47), (13, 64, 64), (199, 1100, 70)
    for rows, inputs, outputs in shapes:
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        x = torch.randn(rows, inputs)
        weight = quantize(weight, form) if form in (8, 4) else weight.to(form).float()
        linear, weight = PanelLinear(weight, bias), weight.float()
        assert linear.format == form
        error = 1e-2 if form in (8, 4) else 2e-4  # Beside integers, the rows have 16 bits.
        torch.testing.assert_close(linear(x), x @ weight.T + bias, atol=error, rtol=1e-5)
        assert torch.equal(linear(x)[-1:], linear(x[-1:])), "a row's neighbours changed it"
        assert torch.equal(linear.rows(torch.arange(outputs)), weight)


def test_integers_at_their_limits_do_not_overflow_and_a_nan_stays_in_its_row(lanes):
    values, scales = torch.full((3, 4096), -128, dtype=torch.int8), torch.ones(3, 128).half()
    linear = PanelLinear(QuantizedWeight(values, scales, 8, 4096), None)
    x = torch.tensor([1, -1e30, 0, 1e-20, 1, 1])[:, None].repeat(1, 4096)
    x[4, 7], x[5, 9] = torch.nan, torch.inf
    torch.testing.assert_close(linear(x)[:4, 0], x[:4, 0] * -128 * 4096, atol=0, rtol=1e-5)
    assert not linear(x)[4:].isfinite().any()


def test_adapters(lanes):
    for inputs, outputs in (1, 1), (33, 47), (96, 130):
        targets, x = [AdapterTarget("layer", inputs, outputs)], torch.randn(16, inputs)
        pairs = [(torch.randn(rank, inputs), torch.randn(rank, outputs)) for rank in (1, 7, 40)]
        weights = [LoraWeights(targets, {"layer": pair}, "cpu", native=True) for pair in pairs]
        chosen = np.array([0, 1, -1, 2, 1, 2, 2, 0, 2, 1, -1, 2, 2, 2, 2, 2])
        out = StepAdapters(weights, chosen).add(0, x, torch.ones(16, outputs), native=True)
        for row, place in enumerate(chosen):
            a, b = pairs[place]
            expected = 1 + (x[row] @ a.T @ b) * int(place >= 0)
            torch.testing.assert_close(out[row], expected, atol=2e-4, rtol=1e-5)
            alone = StepAdapters(weights, chosen[row : row + 1])
            alone = alone.add(0, x[row, None], torch.ones(1, outputs), native=True)
            assert torch.equal(alone[0], out[row]), "a row's neighbours changed it"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(lanes, dtype):
    queries, keys = [1, 70, 1, 2, 7], [1, 150, 333, 2, 40]
    starts = [0, *itertools.accumulate(queries)]
    sights = {"causal": True}, {"causal": True, "window": 9, "sinks": 2}, {"causal": False}
    for size, sight in itertools.product([6, 64, 96, 128], sights):
        slots = torch.randperm(5 * 333).view(5, 333)
        new = [slots[s, keys[s] - queries[s] : keys[s]] for s in range(5)]
        metadata = AttentionMetadata(
            key_slots=slots,
            key_counts=torch.tensor(keys),
            slot_mapping=torch.cat(new),
            host_key_counts=keys,
            query_starts=starts,
            **sight,
        )
        pools = torch.randn(2, 2, 5 * 333, size).to(dtype)
        inputs = torch.randn(starts[-1], 10, size).split([6, 2, 2], 1)
        ours, theirs = pools.clone(), pools.clone()
        got = NativeAttention(metadata).attend(LayerCache(*ours), *inputs, Scoring(0.3))
        expected = TorchAttention(metadata).attend(LayerCache(*theirs), *inputs, Scoring(0.3))
        torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-5)
        assert torch.equal(ours, theirs)


async def test_fused_layers(lanes, tmp_path):
    model, (prompt,) = build(CONFIGS["llama"](), tmp_path), prompts(20)
    async with loaded(tmp_path, backend="native") as (_, llm):
        assert [(await llm.generate(prompt, greedy(8))).token_ids] == generate(model, prompt, 8)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
async def test_with_no_compiler_pytorch_takes_over(compiler, tmp_path, monkeypatch, caplog):
    model, (prompt,) = build(CONFIGS["llama"](), tmp_path), prompts(20)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(tmp_path / "empty"))
    with caplog.at_level(logging.WARNING, "greenroom"):
        async with loaded(tmp_path) as (engine, llm):
            assert [(await llm.generate(prompt, greedy(8))).token_ids] == generate(model, prompt, 8)
            with pytest.raises(gr.ConfigError, match=compiler):
                await engine.load("m", gr.LLM(tmp_path, backend="native"))
    assert "Generating in plain PyTorch" in caplog.text


async def test_kernels_that_multiply_wrongly_are_not_used(tmp_path, monkeypatch):
    build(CONFIGS["llama"](), tmp_path)
    (tmp_path / "fault.h").write_text("#include <stdint.h>\n#define INT16_MAX 65535\n")
    monkeypatch.setenv("CC", f"cc -O0 -include {tmp_path / 'fault.h'}")
    monkeypatch.setenv("GREENROOM_KERNEL_CACHE", str(tmp_path / "cache"))
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="differs from PyTorch's"):
            await engine.load("m", gr.LLM(tmp_path, backend="native"))


async def test_more_threads_than_cores_give_the_same_result(tmp_path):
    """They lose their cores at any moment, and the others go on without them."""
    model, inputs = build(CONFIGS["qwen2"](), tmp_path), prompts(3, 150, 40)
    before = torch.get_num_threads()
    try:
        async with loaded(tmp_path, backend="native", threads=9) as (_, llm):
            results = await asyncio.gather(*(llm.generate(p, greedy(20)) for p in inputs))
    finally:
        torch.set_num_threads(before)
    assert [[result.token_ids] for result in results] == [generate(model, p, 20) for p in inputs]

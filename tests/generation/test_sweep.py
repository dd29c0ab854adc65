"""The list of supported families is true. `make families` checks all; this checks a sample."""

import asyncio
import json
import random

import pytest
import torch
import transformers as tf

import greenroom as gr
from generation import sweep
from generation.scripted import greedy, report
from generation.tiny import generate, loaded, prompts
from greenroom.backends.hf.families import FAMILIES, SWEPT, refusal

pytestmark = pytest.mark.filterwarnings("ignore")

LISTED = json.loads(SWEPT.read_text())
POPULAR = [
    *("gemma2", "gemma3", "gemma3_text", "phi3", "smollm3", "granite", "granitemoehybrid"),
    *("olmo2", "gpt_neox", "ministral", "ministral3", "mixtral", "qwen3_moe", "gpt_oss"),
]
SAMPLE = random.Random(0).sample(sorted({*LISTED["supported"]} - {*POPULAR}), 3)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", POPULAR + SAMPLE)
async def test_a_supported_family_is_right(kind, tmp_path):
    assert kind in FAMILIES
    own_attention = kind in ("gemma2", "gpt_oss")  # A soft cap, and sinks.
    backends = ["native", "torch"] if own_attention else ["native"]
    reason, details = await sweep.verdict(kind, tmp_path, backends)
    assert reason == sweep.RIGHT, details


@pytest.mark.parametrize("kind", ["bloom", "lfm2", "bert"])
async def test_a_refused_family_is_refused_for_the_reason_listed(kind, tmp_path):
    assert (await sweep.verdict(kind, tmp_path))[0] == refusal(kind)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=f"{kind}.*{refusal(kind)}"):
            await engine.load("m", gr.LLM(tmp_path))


async def test_the_sweep_notices_a_dropped_soft_cap(tmp_path, monkeypatch):
    from greenroom.backends.hf.attention import interface, metadata

    monkeypatch.setattr(interface, "Scoring", lambda scale, *_: metadata.Scoring(scale))
    reason, _ = await sweep.verdict("gemma2", tmp_path, ["native"])
    assert "log-probabilities are not those of transformers" in reason


def test_every_architecture_has_a_verdict_and_the_manual_shows_it():
    kinds = [*LISTED["supported"], *(kind for own in LISTED["refused"].values() for kind in own)]
    if LISTED["transformers"] == tf.__version__:  # Another's new architectures are refused.
        assert sorted(kinds) == sweep.ARCHITECTURES
    assert FAMILIES.keys() - {"t5", "bart", "whisper"} == set(LISTED["supported"])
    assert sweep.PAGE.read_text() == sweep.page(LISTED)


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba", "attention"]}, "linear_att"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"is_causal": False}, "the option is_causal"),
        ("falcon", {"alibi": True}, "mask of its own"),
    ],
)
async def test_a_supported_familys_config_may_ask_for_too_much(kind, fields, cause, tmp_path):
    reason, details = await sweep.verdict(kind, tmp_path, ["native"], **fields)
    assert cause in reason + details


def _long_factors(count):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    return rope | {"short_factor": [1.3] * count, "long_factor": [4.0] * count}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("phi3", {"rope_parameters": _long_factors(6) | {"partial_rotary_factor": 0.75}}),  # Phi-4.
        ("llama", {"rope_parameters": _long_factors(8)}),  # Its fused layers run one at a time.
        ("stablelm", {"qk_layernorm": True, "use_parallel_residual": True}),
        ("youtu", {}),  # Transformers writes to its embedding as it loads.
    ],
)
async def test_a_config_that_is_out_of_the_ordinary_is_right(kind, fields, tmp_path):
    reason, details = await sweep.verdict(kind, tmp_path, ["native"], **fields)
    assert reason == sweep.RIGHT, details


async def test_tokens_that_mix_outside_attention_are_noticed_at_load(tmp_path, monkeypatch):
    mlp = tf.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    assert "mixes tokens outside" in (await sweep.verdict("llama", tmp_path))[0]


async def test_an_attention_option_that_is_not_applied_is_refused(tmp_path, monkeypatch):
    attention = tf.models.llama.modeling_llama.LlamaAttention
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: forward(*a, **k, alibi=1.0))
    assert "the option alibi" in (await sweep.verdict("llama", tmp_path))[0]


SHORT = 16


def long_rope(kind, folder):
    factors = {"short_factor": [1.1] * 8, "long_factor": [3.0 + n for n in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SHORT}
    own = {"original_max_position_embeddings": SHORT} if kind == "phi3" else {}
    return sweep.build(sweep.tiny_config(kind, rope_parameters=rope | factors, **own), folder)


def check_each_step(model, prompt, result):
    """Transformers rotates a whole sequence by its length, so each token needs its own pass."""
    for step, (token, logprob) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        best = sweep.logprobs(model, prompt + result.token_ids[:step])[-1].max(0)
        assert (token, logprob) == (best.indices, pytest.approx(float(best.values), abs=2e-4))


@pytest.mark.parametrize("kind", ["phi3", "llama"])
async def test_long_rope_follows_each_requests_own_length(kind, tmp_path):
    model, (text,) = long_rope(kind, tmp_path), prompts(30)
    sampling = greedy(6, logprobs=True, ignore_eos=True)
    texts = [text[:length] for length in (30, 5, 13, SHORT, SHORT + 1)]  # They start alike.
    async with loaded(tmp_path, max_num_tokens=24, cache={"tokens_per_block": 4}) as (engine, llm):
        results = await asyncio.gather(*(llm.generate(text, sampling) for text in texts))
        assert report(engine).preemptions == 2
        for text, result in zip(texts, results):
            check_each_step(model, text, result)
        text, expected = texts[2], results[2].token_ids
        again = await llm.generate(text, sampling)
        assert (again.token_ids, again.usage.cached_tokens) == (expected, 12)
        check_each_step(
            model,
            text,
            await llm.generate(text, sampling, speculative=gr.Draft(expected, adaptive=False)),
        )
        for text, result in zip(texts[2:], results[2:]):
            handed = await llm.generate(await llm.prefill(text, sampling))
            assert handed.logprobs == pytest.approx(result.logprobs, abs=2e-4)


async def test_phi3_crosses_to_long_rope_as_generate_does(tmp_path):
    model, (prompt,) = long_rope("phi3", tmp_path), prompts(13)
    async with loaded(tmp_path) as (_, llm):
        for beams in 1, 3:
            result = await llm.generate(prompt, greedy(8, beam_width=beams))
            assert [beam.token_ids for beam in result.beams] == generate(model, prompt, 8, beams)


async def test_dynamic_rope_is_fixed_within_the_models_positions(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    own = {"rope_parameters": rope, "max_position_embeddings": 45}
    assert (await sweep.verdict("llama", tmp_path, ["native"], **own))[0] == sweep.RIGHT

"""A model split over ranks gives what it gives whole."""

import asyncio
import gc
import threading
import weakref
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr
from generation import tiny
from generation.heads import published
from generation.scaling.calls import (
    SCHEMA,
    UNEVEN,
    assert_same,
    generate_all,
    hand_over,
    mixed_calls,
)
from generation.scripted import greedy, report
from generation.speculation.models import blur
from greenroom.backends.llm.paging import KVMemory
from greenroom.backends.llm.parallel import communicator, runner
from greenroom.backends.llm.parallel import pipeline as pipeline_stage
from greenroom.backends.llm.parallel.layout import ParallelLayout
from greenroom.backends.llm.speculation.proposer import Proposer
from greenroom.backends.llm.speculation.speculator import make_proposer
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation
from support import until

CROWDED = {"max_num_tokens": 11, "cache": {"max_tokens": 72, "tokens_per_block": 4}}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """So that tiny steps are cut into micro-batches, and their sums go both ways."""
    monkeypatch.setattr(pipeline_stage, "LEAST_TOKENS_ON_CPU", 5)
    monkeypatch.setattr(communicator, "BUFFER_BYTES", 10 * 72 * 4)


def split(tensor, pipeline):
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline}


@pytest.mark.parametrize(
    ("family", "backend", "tensor", "pipeline"),
    [
        ("llama", "native", 2, 2),
        ("llama", "torch", 3, 1),  # More ranks than KV heads.
        ("mistral", "native", 2, 1),
        ("qwen2", "torch", 2, 3),  # A stage with no layer in one of the pools.
        ("qwen3", "native", 1, 3),
        ("gpt2", "native", 2, 1),
        ("gpt2", "torch", 2, 2),
    ],
)
async def test_ranks_give_the_output_of_one(family, backend, tensor, pipeline, ranks, tmp_path):
    model = tiny.build(tiny.CONFIGS[family](), tmp_path)
    calls, options = mixed_calls(), {"backend": backend, **CROWDED}
    async with tiny.loaded(tmp_path, **options) as (_, llm):
        expected = await generate_all(llm, calls)
    async with tiny.loaded(tmp_path, **options, **split(tensor, pipeline)) as (_, llm):
        results = await generate_all(llm, calls)
    assert len(ranks) == tensor * pipeline
    assert_same(results, expected)
    assert results[0].token_ids == tiny.generate(model, calls[0][0], 9)[0]


@pytest.mark.parametrize("backend", ["native", "torch"])
async def test_bfloat16_stays_close(backend, uneven, ranks):
    found, sampling = [], greedy(6, logprobs=True, prompt_logprobs=True, logit_bias={9: 100})
    for layout in split(1, 1), split(2, 2):
        async with tiny.loaded(uneven, dtype="bfloat16", backend=backend, **layout) as (_, llm):
            result = await llm.generate(tiny.prompts(30)[0], sampling)
            found.append(result.prompt_logprobs[1:] + result.logprobs)
    assert found[1] == pytest.approx(found[0], abs=0.3)


def held(tensors):
    """A view keeps all of its storage alive."""
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2)])
async def test_each_rank_holds_an_equal_share_of_uneven_heads(
    tensor, pipeline, uneven, ranks, monkeypatch
):
    monkeypatch.setattr(runner, "replace_layers", lambda *_, **__: None)  # It hides the weights.
    weights = held(tf.AutoModelForCausalLM.from_pretrained(uneven).parameters())
    cache = 4 * 2 * 3 * 16 * 4 * (64 + 16)  # Block 0 is spare.
    async with tiny.loaded(uneven, cache={"max_tokens": 64}, **split(tensor, pipeline)):
        for rank in ranks:
            assert held(rank._model.parameters()) / weights == pytest.approx(1 / len(ranks), 0.03)
            assert held(rank.kv_cache._pools) == cache / len(ranks)


def test_every_head_layer_and_word_has_its_place():
    for group, kv_heads, pipeline in product([1, 2, 3], [1, 2, 3, 5], [1, 3]):
        for tensor in range(1, group * kv_heads + 1):
            sizes = {"layer_count": 7, "head_count": group * kv_heads, "kv_head_count": kv_heads}
            layout = ParallelLayout(tensor=tensor, pipeline=pipeline, vocab_size=211, **sizes)
            assert [w for rank in range(layout.size) for w in layout.vocabulary(rank)] == [
                *range(211)
            ]
            for layer in range(7):
                shares = [layout.heads(rank, layer) for rank in layout.holders(layer)]
                assert len(shares) == tensor
                assert sorted(q for s in shares for q in s.queries) == [*range(group * kv_heads)]
                for share in shares:
                    assert share.keys and {q // group for q in share.queries} == set(share.keys)


def test_micro_batches_are_even_runs_of_whole_sequences():
    assert pipeline_stage.micro_batches([0, 1, 2, 3], 12, 8) == [(0, 3)]
    assert pipeline_stage.micro_batches([0, 500], 12, 8) == [(0, 1)]
    assert pipeline_stage.micro_batches([*range(33)], 12, 8) == [(0, 16), (16, 32)]
    assert pipeline_stage.micro_batches([0, 1, 2, 100, 200, 201], 12, 2) == [(0, 3), (3, 5)]


async def test_drafts_are_checked_by_every_rank(uneven, ranks, tmp_path):
    blur(tiny.build(tf.LlamaConfig(**UNEVEN), tmp_path), tmp_path)
    (prompt,), sampling = tiny.prompts(9), greedy(24, ignore_eos=True)
    drafting = gr.DraftModel(tmp_path, adaptive=False)
    async with tiny.loaded(uneven, speculative=drafting, **split(2, 2)) as (engine, llm):
        expected = await llm.generate(prompt, sampling, speculative=False)
        assert_same([await llm.generate(prompt, sampling)], [expected])
        assert 0 < report(engine).accepted_tokens < report(engine).draft_tokens


async def test_draft_logits_from_another_process_decide_for_every_rank(uneven, ranks):
    model = tf.AutoModelForCausalLM.from_pretrained(uneven).requires_grad_(False)
    (prompt,), tokens = tiny.prompts(9), [40, 41, 42, 43, 44, 45]
    logits = model(torch.tensor([prompt + tokens])).logits[:, 8:-1].numpy()
    in_worker = gr.ModelConfig(instance_group=[gr.InstanceGroup(placement=gr.WorkerProcess())])
    async with tiny.loaded(uneven, **split(2, 2)) as (engine, llm):
        drafter = await engine.load("drafter", lambda batch: {"logits": logits}, in_worker)
        sent = (await drafter.infer({"prompt": np.array([prompt])}))["logits"][0]
        # Drawn from the target's own logits, every draft is taken, however unlikely it was.
        sampling = gr.Sampling(max_new_tokens=10, ignore_eos=True, logprobs=True)
        draft = gr.Draft(tokens, logits=sent, adaptive=False)
        result = await llm.generate(prompt, sampling, speculative=draft)
        assert result.token_ids[:6] == tokens and report(engine).accepted_tokens == 6
    # What follows is right only if every rank has kept the drafts in its cache.
    chances = model(torch.tensor([prompt + result.token_ids])).logits[0, 8:-1].log_softmax(1)
    assert result.logprobs == pytest.approx(chances[range(10), result.token_ids].tolist(), abs=2e-3)


async def test_every_rank_keeps_the_accepted_branch_of_a_tree(small_vocabulary, ranks, monkeypatch):
    movers, move = set(), KVMemory.move
    monkeypatch.setattr(KVMemory, "move", lambda m, slots: (movers.add(m), move(m, slots)))
    trees = gr.Lookahead(window=2, ngram=3, adaptive=False)
    calls = [([n, 3, 4, n, 3, 5, n], greedy(24, ignore_eos=True, logprobs=True)) for n in range(6)]
    async with tiny.loaded(small_vocabulary, speculative=trees, **split(2, 2)) as (_, llm):
        assert_same(
            await generate_all(llm, calls), await generate_all(llm, calls, speculative=False)
        )
    assert len(movers) == 4


@pytest.fixture
def small_vocabulary(tmp_path):
    tiny.build(tf.LlamaConfig(**UNEVEN | {"vocab_size": 9}), tmp_path)
    return tmp_path


@dataclass(frozen=True)
class Watching(Speculation):
    """Uses all that trained heads use of their target, and drafts nothing."""

    seen: list = field(default_factory=list)

    def proposer(self, checkpoint):
        seen = self.seen

        class Watcher(Proposer):
            reads, inner_layers = "all", (3, 0, 2)

            def load(self, target):
                self.target = target

            def reach(self, options):
                return 1

            def propose(self, turns):
                for turn in turns:
                    seen.extend([turn.hidden, *turn.inner, self.target.head(turn.hidden)])
                    seen.append(self.target.embed(torch.tensor([0, 130, 258])))
                return [None] * len(turns)

        return Watcher()


make_proposer.register(Watching, Watching.proposer)


@pytest.mark.parametrize("backend", ["native", "torch"])
async def test_a_drafter_sees_the_states_of_every_stage(backend, uneven, ranks):
    whole, parted = Watching(), Watching()
    for watching, layout in (whole, split(1, 1)), (parted, split(2, 2)):
        async with tiny.loaded(uneven, backend=backend, speculative=watching, **layout) as (_, llm):
            await generate_all(llm, [(prompt, greedy(3)) for prompt in tiny.prompts(9, 7)])
    assert len(whole.seen) == 24
    torch.testing.assert_close(parted.seen, whole.seen, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (gr.Medusa, published.medusa),
        (gr.ReDrafter, published.redrafter),
        (gr.Eagle, published.eagle3),
    ],
)
async def test_trained_heads_draft_for_a_split_model(kind, write, ranks, tmp_path_factory):
    target, heads = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("heads")
    model, (prompt,) = tiny.build(tf.LlamaConfig(**published.TARGET), target), tiny.prompts(9)
    write(model, heads)
    drafting = kind(heads, adaptive=False)
    async with tiny.loaded(target, speculative=drafting, **split(2, 1)) as (engine, llm):
        assert [(await llm.generate(prompt, greedy(6))).token_ids] == tiny.generate(
            model, prompt, 6
        )
        assert report(engine).draft_tokens


async def test_a_hand_over_crosses_between_any_two_layouts(uneven, ranks):
    calls = [*mixed_calls(), ("Answer:", gr.Sampling(json_schema=SCHEMA, seed=1))]
    cache = gr.KVCache(attention_windows=[6, None], sink_tokens=2)
    async with gr.Engine() as engine:
        one, four, copies = [
            await engine.load(str(layout), gr.LLM(uneven, kv_cache=cache, **split(*layout)))
            for layout in [(1, 1), (2, 2), (4, 1)]
        ]
        expected = await generate_all(one, calls)
        for sides in (one, four), (four, copies), (copies, one):
            assert_same(await asyncio.gather(*(hand_over(*sides, *c) for c in calls)), expected)


@pytest.mark.parametrize("layout", [split(2, 1), split(1, 2)], ids=["in a sum", "in gloo"])
async def test_a_rank_that_hangs_within_a_layer_is_given_up(layout, uneven, ranks):
    released = threading.Event()
    async with tiny.loaded(uneven, **layout) as (_, llm):
        worker, first = sorted(ranks, key=lambda rank: -rank._rank)
        worker._stack[1].register_forward_pre_hook(lambda *_: released.wait(30) and None)
        driver = first._calling.__self__
        driver.limit_waits(0.2)
        driver.processes.kill = lambda kill=driver.processes.kill: (released.set(), kill())
        with pytest.raises(gr.ModelError, match=r"did not answer for 0\.2 s"):
            await llm.generate([5, 6], greedy(4))
        assert len((await llm.generate([5, 6], greedy(4))).token_ids) == 4


@pytest.mark.parametrize("failing", [0, 3])
async def test_an_error_in_one_rank_fails_the_step_and_all_ranks_start_again(
    failing, uneven, ranks
):
    def run_out(*_, **__):
        raise MemoryError("no room")

    call = tiny.prompts(20)[0], greedy(4, logprobs=True)  # Its cached prefix is lost with them.
    async with tiny.loaded(uneven, **split(2, 2)) as (_, llm):
        expected = await llm.generate(*call)
        next(rank for rank in ranks if rank._rank == failing)._stack[1].forward = run_out
        with pytest.raises(
            gr.ModelError, match=f"stopped: rank {failing} [^;]*raised MemoryError: no room.$"
        ):
            await llm.generate(*call)
        assert_same([await llm.generate(*call)], [expected])
        assert len(ranks) == 8


async def test_a_request_outside_the_lost_step_goes_on_with_the_new_ranks(uneven, ranks):
    call = tiny.prompts(20)[0], greedy(12, ignore_eos=True)
    async with gr.Engine() as engine:
        config = gr.ModelConfig(stream_window=2)
        llm = await engine.load("m", gr.LLM(uneven, tensor_parallel=2), config)
        expected, before = await llm.generate(*call), report(engine).generated_tokens
        async with llm.stream(*call) as unread:
            await until(lambda: report(engine).generated_tokens >= before + 2)
            next(rank for rank in ranks if rank._rank == 1)._stack[0].forward = None
            with pytest.raises(gr.ModelError, match="rank 1"):
                await llm.generate([5, 6], greedy(4))
            assert [t async for chunk in unread for t in chunk.token_ids] == expected.token_ids


async def test_a_rank_lost_in_silence_gives_no_hand_over(uneven, ranks):
    """As with NCCL, whose calls then return at once, with whatever their buffers held."""

    def give_up():
        raise TimeoutError

    async with tiny.loaded(uneven, tensor_parallel=2) as (_, llm):
        first = next(rank for rank in ranks if rank._rank == 0)

        def receive_layer(*where, receive=first.kv_cache._receive_layer):
            first._parallel.world.check = give_up
            return receive(*where).zero_()

        first.kv_cache._receive_layer = receive_layer
        with pytest.raises(gr.ModelError, match="ranks have stopped"):
            await llm.prefill([5, 6], greedy(4))


async def test_a_rank_that_dies_while_idle_is_replaced_and_no_request_fails(uneven, ranks, caplog):
    async with tiny.loaded(uneven, tensor_parallel=2) as (_, llm):
        expected = await llm.generate([5, 6], greedy(4))
        next(rank for rank in ranks if rank._rank == 0)._calling.__self__.processes.kill()
        await until(lambda: "rank 1 (process 0) returned" in caplog.text)
        assert_same([await llm.generate([5, 6], greedy(4))], [expected])
        assert len(ranks) == 4


async def test_a_rank_that_cannot_load_fails_the_load_or_the_restart(uneven, ranks, monkeypatch):
    def cut(model, checkpoint, layout, rank, cut=runner.shard):
        assert rank != 1, "no room"
        cut(model, checkpoint, layout, rank)

    async with tiny.loaded(uneven, tensor_parallel=2) as (engine, llm):
        next(rank for rank in ranks if rank._rank == 1)._stack[0].forward = None
        monkeypatch.setattr(runner, "shard", cut)
        with pytest.raises(gr.ModelError, match=r"rank 1 .*raised AssertionError: no room"):
            await engine.load("other", gr.LLM(uneven, tensor_parallel=3))
        with pytest.raises(gr.ModelError, match="rank 1"):
            await llm.generate([5, 6], greedy(4))
        with pytest.raises(gr.Unavailable, match=r"a new copy could not start.*no room"):
            await llm.generate([5, 6], greedy(4))
        assert not report(engine).slots_in_use


async def test_unloading_frees_every_rank_at_once(uneven, ranks):
    gc.collect()
    gc.disable()
    try:
        async with tiny.loaded(uneven, **split(2, 2)):
            memories = [weakref.ref(rank.kv_cache) for rank in ranks]
            ranks.clear()
        assert [memory() for memory in memories] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("t5", split(2, 1), "t5 model, which has an encoder, so it cannot be split"),
        ("llama", split(5, 1), "tensor_parallel is 5, but the model has only 4 attention heads"),
        ("llama", split(1, 4), "pipeline_parallel is 4, but the model has only 3 layers"),
        ("llama", split(0, 1), "tensor_parallel must be"),
        ("llama", split(1, 1.5), "pipeline_parallel must be"),
    ],
)
async def test_a_split_that_cannot_be_made_is_refused(family, layout, message, tmp_path):
    tiny.CONFIGS[family]().save_pretrained(tmp_path)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match=message):
            await engine.load("m", gr.LLM(tmp_path, **layout))

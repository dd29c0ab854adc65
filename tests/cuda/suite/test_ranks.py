"""NCCL between ranks, and hand-overs to and from a GPU. Only `make gpu-check` runs these."""

import asyncio
import os
import signal

import pytest
import torch

import greenroom as gr
from greenroom.backends.llm.parallel import communicator, processes
from greenroom.backends.llm.parallel import pipeline as pipeline_stage
from tests.generation.tiny import CONFIGS, build, generate, loaded, prompts

pytestmark = pytest.mark.real_gpu

ON_GPU = {"device": "cuda", "dtype": "float32"}
CALLS = [(prompt, beams) for prompt in prompts(21, 1, 9, 14) for beams in (1, 3)]
SPLITS = ["tensor_parallel", "pipeline_parallel"]


def greedy(count, beams=1):
    return gr.Sampling(max_new_tokens=count, temperature=0, beam_width=beams)


def assert_equal_to_transformers(results, model):
    for (prompt, beams), result in zip(CALLS, results, strict=True):
        assert [beam.token_ids for beam in result.beams] == generate(model, prompt, 12, beams)


async def hand_over_all(prefill, decode):
    handovers = await asyncio.gather(*(prefill.prefill(p, greedy(12, n)) for p, n in CALLS))
    return await asyncio.gather(*map(decode.generate, handovers))


def test_nccl_takes_the_calls_that_a_group_makes(tmp_path):
    """Two ranks cannot share a GPU, so with one GPU a group of one is all that can be tried."""
    group = communicator.Communicator(0, 1, "cuda:0")
    group._backend = communicator._nccl(
        torch.distributed.FileStore(str(tmp_path / "store"), 1), 0, 1
    )
    group._peers = [0]  # Or it would skip every call.
    group.limit_waits(30)
    assert group.sum(torch.arange(4.0, device="cuda")).tolist() == [0, 1, 2, 3]
    group.check()
    group.abort()
    with pytest.raises(ConnectionError):
        group.check()
    group.close()


async def test_a_hand_over_crosses_between_a_gpu_and_a_cpu(tmp_path):
    model = build(CONFIGS["llama"](), tmp_path)
    async with loaded(tmp_path, **ON_GPU) as (_, gpu), loaded(tmp_path) as (_, cpu):
        assert_equal_to_transformers(await hand_over_all(gpu, cpu), model)
        assert_equal_to_transformers(await hand_over_all(cpu, gpu), model)


@pytest.mark.two_gpus
@pytest.mark.parametrize("split", SPLITS)
async def test_two_gpus_give_the_output_of_transformers(split, tmp_path):
    model = build(CONFIGS["llama"](), tmp_path)
    # Enough tokens in one step that a pipeline cuts it into micro-batches.
    long = prompts(*[pipeline_stage.LEAST_TOKENS_ON_GPU // 2] * 8)
    options = {"max_num_tokens": sum(map(len, long)), split: 2, **ON_GPU}
    async with loaded(tmp_path, **options) as (_, two), loaded(tmp_path) as (_, cpu):
        results = await asyncio.gather(*(two.generate(p, greedy(12, n)) for p, n in CALLS))
        assert_equal_to_transformers(results, model)
        results = await asyncio.gather(*(two.generate(prompt, greedy(3)) for prompt in long))
        assert [[r.token_ids] for r in results] == [generate(model, prompt, 3) for prompt in long]
        assert_equal_to_transformers(await hand_over_all(two, cpu), model)
        assert_equal_to_transformers(await hand_over_all(cpu, two), model)


@pytest.mark.two_gpus
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
async def test_a_lost_rank_fails_its_step_and_is_replaced(fault, tmp_path, monkeypatch):
    children, start = [], processes.Child
    monkeypatch.setattr(
        processes, "Child", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )
    monkeypatch.setattr("greenroom.backends.llm.parallel.model.DEFAULT_WAIT_SECONDS", 10)
    model = build(CONFIGS["llama"](), tmp_path)
    endless = gr.Sampling(max_new_tokens=250, ignore_eos=True)
    async with loaded(tmp_path, tensor_parallel=2, **ON_GPU) as (_, llm):
        async with llm.stream([5, 6], endless) as chunks:
            await anext(chunks)
            os.kill(children[0].pid, fault)
            with pytest.raises(gr.ModelError, match="ranks have stopped"):
                async for _ in chunks:
                    pass
        assert [(await llm.generate([7, 8], greedy(5))).token_ids] == generate(model, [7, 8], 5)
    assert [child.ending for child in children] == ["was killed by SIGKILL"] * 2

"""A generation step's buffers on their way to a GPU, and real models on a real one."""

import asyncio

import numpy as np
import pytest
from foreign import on_gpu, read
from raw_memory import download

import greenroom as gr
import greenroom_kernels as gk
from greenroom.backends.llm.upload import Uploader
from greenroom_actors.core.errors import DeviceLost
from greenroom_actors.schedulers.generation.buffers import SparseRows
from greenroom_actors.schedulers.generation.prompts import read_mask

ILLEGAL_ADDRESS = 700


@pytest.fixture
def uploader():
    made = Uploader(0)
    yield made
    made.close()


def step_buffers(rng):
    beams = [(1, rng.integers(0, 3, (3, 21), np.int32)), (5, rng.integers(0, 2, (2, 40), np.int32))]
    masks = [(2, rng.random((7, 33)) < 0.5), (11, rng.random((1, 50)) < 0.5)]
    return {
        "token_ids": rng.integers(0, 50_000, 37),
        "position_ids": rng.integers(0, 99, (2, 37)),
        "logit_rows": np.empty(0, np.int64),
        "blocks 0": rng.integers(0, 99, (7, 3), np.int32),
        "indirection": SparseRows((7, 40), np.int32(0), beams),
        "cross_mask": SparseRows((13, 50), np.True_, masks),
    }


def dense(buffer):
    return buffer.dense() if isinstance(buffer, SparseRows) else buffer


def test_every_buffer_arrives(uploader, rng):
    for _ in range(3):
        buffers = step_buffers(rng)
        tensors = uploader.upload(buffers)
        for name, buffer in buffers.items():
            assert (tensors[name].shape, tensors[name].dtype) == (buffer.shape, dense(buffer).dtype)
            if tensors[name].nbytes:
                np.testing.assert_array_equal(read(tensors[name]), dense(buffer))
        del tensors


def test_a_step_is_one_launch_from_pinned_memory_that_is_reused(standin, uploader, rng):
    for _ in range(5):
        uploader.upload(step_buffers(rng))
    assert (standin.count("cuLaunchKernel"), standin.count("pageable_copies")) == (5, 0)
    allocations = standin.count("cuMemHostAlloc"), standin.count("cuMemAlloc")
    uploader.upload(step_buffers(rng))
    assert (standin.count("cuMemHostAlloc"), standin.count("cuMemAlloc")) == allocations


def test_a_table_is_not_rewritten_while_the_model_reads_it(device, stream, uploader, rng):
    tables = rng.integers(0, 2**31, (8, 4, 16), np.int32)
    copies = gk.allocate_device(device, tables.nbytes)
    for step, table in enumerate(tables):
        tensor = uploader.upload({"blocks 0": table, "token_ids": np.arange(3)})["blocks 0"]
        tensor.__dlpack__(stream=gk.DEFAULT_STREAM)
        to = copies.address + step * table.nbytes
        device.call("cuMemcpyAsync", to, tensor.address, table.nbytes, gk.DEFAULT_STREAM)
        del tensor
    device.synchronize()
    assert download(stream, copies.address, tables.nbytes).tobytes() == tables.tobytes()


def test_a_mask_may_be_on_the_device(rng):
    mask = (rng.random((5, 19)) < 0.5) | np.eye(5, 19, dtype=bool)
    np.testing.assert_array_equal(read_mask(on_gpu(mask), 19), mask)


def test_a_lost_device_is_told_from_other_errors(standin, uploader):
    uploader.check_device()
    standin.fail("cuCtxSynchronize", ILLEGAL_ADDRESS, times=1)
    with pytest.raises(DeviceLost, match="cuda:0 was lost"):
        uploader.check_device()


@pytest.mark.real_gpu
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gpt2", "t5", "bart"])
async def test_output_on_a_gpu_equals_transformers(family, tmp_path):
    import torch

    from tests.generation.tiny import CONFIGS, build, generate, loaded, prompts

    model = build(CONFIGS[family](), tmp_path)
    calls = [(prompt, beams) for prompt in prompts(21, 1, 9, 14) for beams in (1, 3)]
    options = {"device": "cuda", "dtype": "float32", "max_num_tokens": 11}
    cache = {"max_tokens": 72, "tokens_per_block": 4}
    async with loaded(tmp_path, cache=cache, **options) as (_, llm):

        def call(prompt, **settings):
            mask = torch.ones(1, len(prompt), dtype=torch.bool, device="cuda")
            mask = mask if model.config.is_encoder_decoder else None
            sampling = gr.Sampling(max_new_tokens=12, **settings)
            return llm.generate(prompt, sampling, cross_attention_mask=mask)

        results = await asyncio.gather(*(call(p, temperature=0, beam_width=n) for p, n in calls))
        random = {"seed": 1, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
        once, twice = [await call(calls[0][0], logit_bias={5: 1}, **random) for _ in range(2)]
    for (prompt, beams), result in zip(calls, results):
        assert [beam.token_ids for beam in result.beams] == generate(model, prompt, 12, beams)
    assert once.token_ids == twice.token_ids

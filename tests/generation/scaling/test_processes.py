"""Ranks as real processes. Each takes seconds to import PyTorch, so one test covers their life."""

import asyncio
import os
import signal
import tempfile

import psutil
import pytest
import torch.distributed

import greenroom as gr
from generation.scaling.calls import assert_same
from generation.scripted import greedy
from greenroom.backends.llm.parallel import processes
from support import until


async def test_a_dead_rank_is_replaced_and_a_hung_one_does_not_delay_closing(
    uneven, monkeypatch, tmp_path
):
    children, start = [], processes.Child
    monkeypatch.setattr(
        processes, "Child", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    endless = [5, 6], greedy(250, ignore_eos=True)
    async with gr.Engine() as engine:
        llm = await engine.load("m", gr.LLM(uneven, tensor_parallel=2, max_batch_size=1))
        assert not torch.distributed.is_initialized() and not list(tmp_path.glob("greenroom*"))
        sockets = psutil.Process(children[0].pid).net_connections()
        assert {end.ip for found in sockets for end in (found.laddr, found.raddr) if end} == {
            "127.0.0.1"
        }

        expected = await llm.generate([7, 8], greedy(5))
        async with llm.stream(*endless) as chunks:
            await anext(chunks)
            os.kill(children[0].pid, signal.SIGKILL)
            waiting = asyncio.create_task(llm.generate([7, 8], greedy(5)))
            with pytest.raises(
                gr.ModelError, match=r"rank 1 \(process \d+\) was killed by SIGKILL"
            ):
                async for _ in chunks:
                    pass
        assert_same([await waiting], [expected])

        os.kill(children[1].pid, signal.SIGSTOP)
        stuck = asyncio.create_task(llm.generate(*endless))
        await until(lambda: engine.stats().models["m"].running)
        closing = asyncio.create_task(engine.aclose(grace=600))
        assert not (await asyncio.wait([closing], timeout=0.05))[0]
        stuck.cancel()
        await asyncio.wait_for(closing, 60)  # The ranks would wait for each other twice as long.
    await until(lambda: children[1].ending == "was killed by SIGKILL")

"""Ranks as real processes: what they listen on, and what happens when one side is lost."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch.distributed

import greenroom as gr
from generation import tiny
from generation.scaling.calls import KINDS, assert_same
from generation.scripted import greedy, report
from greenroom.backends.llm.parallel import followers, model
from support import until

PREFILLER = """
import asyncio, json, sys
import greenroom as gr

async def main():
    async with gr.Engine() as engine:
        llm = await engine.load("m", gr.LLM(sys.argv[1], tensor_parallel=2))
        handover = await llm.prefill("Hello there", gr.Sampling(max_new_tokens=7, beam_width=3))
        print(json.dumps(handover.data.hex()), flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_ranks_stay_on_loopback_and_leave_nothing_when_their_parent_is_killed(
    uneven, tmp_path
):
    command = [sys.executable, "-c", PREFILLER, uneven]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        try:
            data = bytes.fromhex(json.loads(parent.stdout.readline()))
            (rank,) = (leader := psutil.Process(parent.pid)).children()
            sockets = [*leader.net_connections(), *rank.net_connections()]
            assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
        finally:
            parent.kill()
    await until(lambda: gone(rank))
    assert not list(tmp_path.glob("greenroom*"))

    async with tiny.loaded(uneven) as (_, llm):  # The hand-over outlives the engine that made it.
        result = await llm.generate(gr.Handover(data))
        assert_same([result], [await llm.generate("Hello there", KINDS[1])])


async def test_a_dead_or_hung_rank_fails_its_step_and_is_replaced(uneven, monkeypatch):
    children, start, crews, meet = [], followers.Child, [], model.Crew.meet
    monkeypatch.setattr(
        followers, "Child", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )
    monkeypatch.setattr(model.Crew, "meet", lambda crew: (meet(crew), crews.append(crew)))
    endless = [5, 6], greedy(250, ignore_eos=True)
    async with tiny.loaded(uneven, pipeline_parallel=2, max_batch_size=1) as (engine, llm):
        assert not torch.distributed.is_initialized()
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
        monkeypatch.setattr(sys, "executable", "/no/such/python")
        crews[1].limit_waits(0.2)  # Only now, since a busy machine could take as long.
        with pytest.raises(gr.ModelError, match=r"did not answer for 0\.2 s"):
            await llm.generate(*endless)
        assert children[1].ending == "was killed by SIGKILL"
        with pytest.raises(gr.Unavailable, match="replacement failed to load"):
            await llm.generate(*endless)
        assert not report(engine).slots_in_use

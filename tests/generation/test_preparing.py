"""A request whose prompt is still being read, on the tokenizer's thread, is a request like any."""

import asyncio
import threading

import pytest

import greenroom as gr
from generation.scripted import Bytes, Script, greedy, scripted, serving
from support import engine_threads, until


@pytest.fixture
def gate(monkeypatch):
    """Tokenizing waits until this is set, which would never happen if it ran on the loop."""
    opened, encode = threading.Event(), Bytes.encode

    def slow_encode(self, text, **options):
        assert opened.wait(20)
        return encode(self, text, **options)

    monkeypatch.setattr(Bytes, "encode", slow_encode)
    yield opened
    opened.set()


async def started(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0.002)
    return tasks


async def test_it_counts_towards_the_queue_and_keeps_its_turn(gate):
    limit = gr.DynamicBatching(default_queue_policy=gr.QueuePolicy(max_queue_size=2))
    config = gr.ModelConfig(dynamic_batching=limit)
    async with serving(config=config, max_batch_size=1) as (engine, llm, script):
        calls = await started(
            llm.generate("a", greedy(1), request_id="text"), llm.generate([5], greedy(1))
        )
        with pytest.raises(gr.QueueFull):
            await llm.generate("b", greedy(1))
        assert engine.explain("text").waits[-1].reason == "tokenizing"
        gate.set()
        await asyncio.gather(*calls)
    assert script.steps == [[(ord("a"), 0, 1)], [(5, 0, 1)]]


async def test_it_can_be_cancelled_or_time_out(gate):
    async with serving() as (engine, llm, script):
        (cancelled,) = await started(llm.generate("a", greedy(1)))
        cancelled.cancel()
        with pytest.raises(gr.QueueTimeout):
            async with llm.stream("b", greedy(1), queue_timeout=0.01):
                pytest.fail("it was entered")
        gate.set()
        await llm.generate("c", greedy(1))
        assert engine.stats().models["m"].cancelled == 1
    assert script.steps == [[(ord("c"), 0, 1)]]


async def test_closing_waits_for_it_within_the_grace(gate):
    for grace, outcome in (0.01, gr.Unavailable), (20, None):
        await (engine := gr.Engine()).start()
        llm = await engine.load("m", scripted(Script()))
        call, closing = await started(llm.generate("a", greedy(1)), engine.aclose(grace))
        if outcome is None:
            gate.set()
        await asyncio.wait([call, closing])
        assert isinstance(call.exception(), outcome or type(None))
    await until(lambda: not engine_threads())


async def test_a_large_prompt_holds_up_no_other(gate, monkeypatch):
    slow = Bytes.encode
    monkeypatch.setattr(
        Bytes, "encode", lambda self, text, **o: slow(self, "x", **o) if len(text) > 9 else [7]
    )
    async with serving() as (_, llm, script):
        large = await started(*(llm.generate("x" * 17_000, greedy(1)) for _ in range(6)))
        await llm.generate("small", greedy(1))
        assert script.steps == [[(7, 0, 1)]]
        gate.set()
        await asyncio.gather(*large)


async def test_a_bad_prompt_fails_none_that_was_read_with_it(gate):
    async with serving() as (_, llm, _):
        calls = await started(*(llm.generate(text, greedy(1)) for text in ["a", "b", "", "c"]))
        gate.set()
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert [isinstance(result, gr.InvalidRequest) for result in results] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "user", "content": ""}] * 20_000, "20000 messages, and the limit is 4096"),
        ([{"role": "user", "content": "x" * 40_000}], "more than the 512 tokens"),
        ("x" * 40_000, "40000 bytes"),
        ([1] * 2000, "2000 tokens"),
    ],
    ids=["messages", "chat", "text", "tokens"],
)
async def test_a_prompt_past_a_limit_is_refused_unread(gate, prompt, message):
    async with serving() as (_, llm, _):
        (call,) = await started(llm.generate(prompt))
        with pytest.raises(gr.InvalidRequest, match=message):
            call.result()

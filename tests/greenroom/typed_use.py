"""Checked by test_typing.py, and never run. An ignored error marks a call that must fail."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from typing import Any, assert_type

import greenroom as gr


@gr.batched(max_batch_size=8, max_queue_delay=0.002, warmup=["a"])
def plain(texts: list[str]) -> list[int]:
    return []


@gr.batched
async def on_loop(texts: list[str]) -> list[float | Exception]:
    return []


class Service:
    @gr.batched()
    def method(self, texts: list[str]) -> list[bytes]:
        return []


def double(batch: gr.Batch) -> dict[str, Any]:
    return {"y": batch["x"] * 2}


async def functions() -> None:
    assert_type(await plain("a"), int)
    assert_type(await on_loop.with_options(priority=1)("a"), float)
    assert_type(await Service().method("a"), bytes)
    assert_type([n async for n in plain.map(["a"])], list[int])
    assert_type([n async for n in plain.map(["a"], return_exceptions=True)], list[int | gr.Error])
    assert_type(plain.sync("a"), int)
    assert_type(list(plain.sync.map(["a"])), list[int])
    await plain(1)  # type: ignore[arg-type]
    plain.sync(1)  # type: ignore[arg-type]


async def handles(engine: gr.Engine) -> None:
    function = await engine.load("f", plain)
    assert_type(function, gr.FunctionHandle[str, int])
    assert_type(await function.with_options(priority=1)("a"), int)
    assert_type(await engine.load("f", Service().method), gr.FunctionHandle[str, bytes])
    assert_type(await engine.load("m", double, gr.ModelConfig()), gr.ModelHandle)
    assert_type(await engine.load("m", gr.OnnxModel("a.onnx")), gr.ModelHandle)
    assert_type(await engine.load("m", gr.ModelConfig()), gr.ModelHandle)
    llm = await engine.load("chat", gr.LLM("a"))
    assert_type(llm, gr.LLMHandle)
    assert_type(llm.sync.generate("a").text, str)
    await engine.load("m", "a.onnx")  # type: ignore[call-overload]


def blocking() -> None:
    with gr.Engine().sync as engine:
        assert_type(engine, gr.SyncEngine)
        assert_type(engine.load("f", plain), gr.SyncFunctionHandle[str, int])
        assert_type(engine.load("f", plain).with_options(priority=1)("a"), int)
        assert_type(engine.stats().models["f"].succeeded, int)
        model = engine.load("m", double)
        assert_type(model, gr.SyncModelHandle)
        assert_type(model.infer({}, priority=1), gr.Response)
        assert_type(list(model.map([{}], return_exceptions=True)), list[gr.Response | gr.Error])
        with model.sequence() as sequence, sequence.stream({}) as responses:
            assert_type(next(responses), gr.Response)
        llm = engine.load("chat", gr.LLM("a"))
        assert_type(llm, gr.SyncLLMHandle)
        with llm.stream("a", gr.Sampling(max_new_tokens=1)) as chunks:
            assert_type(next(chunks).text, str)
        model.infer({}, priority="high")  # type: ignore[arg-type]
        llm.generate("a", priorty=1)  # type: ignore[call-arg]

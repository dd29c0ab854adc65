import asyncio
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.trace import StatusCode

import greenroom as gr
from serving.live import direct
from support import Recorder, at, batching, rows, serving

TRACE, PARENT = 0x0AF7651916CD43DD8448EB211C80319C, 0xB7AD6B7169203331
TRACEPARENT = f"00-{TRACE:032x}-{PARENT:016x}-01"
TYPED = {"inputs": [gr.Input("x", "FP32", [1])], "outputs": [gr.Output("y", "FP32", [1])]}
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}


class Spans:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def under(self, name):
        return self.provider.get_tracer("test").start_as_current_span(name)

    def child_of(self, caller):
        (parent,) = self.named(caller)
        (child,) = [s for s in self.exporter.get_finished_spans() if s.parent == parent.context]
        return child


@pytest.fixture
def spans():
    spans = Spans()
    with gr.record_spans(spans.provider):
        yield spans


def milliseconds(span):
    return (span.end_time - span.start_time) / 1e6


def linked(span):
    return [link.context for link in span.links]


@pytest.mark.looptime
async def test_each_request_joins_its_own_callers_trace_and_the_batch_links_them(spans):
    async def call(name):
        with spans.under(name):
            await model.infer(rows(7), request_id=name)

    async with serving(Recorder(100), batching(max_queue_delay=0.05)) as (_, model):
        await asyncio.gather(at(0, call, "a"), at(20, call, "b"))
    first, second, (batch,) = spans.child_of("a"), spans.child_of("b"), spans.named("batch m")
    assert first.context.trace_id != second.context.trace_id
    assert [milliseconds(span) for span in (first, second, batch)] == [150, 130, 100]
    assert batch.start_time - first.start_time == 50_000_000
    assert (batch.parent, linked(batch)) == (first.context, [first.context, second.context])
    assert linked(first) == linked(second) == [batch.context]
    assert dict(second.attributes) == {
        "greenroom.model.name": "m",
        "greenroom.model.version": 1,
        "greenroom.request.id": "b",
        "greenroom.rows": 1,
        "greenroom.outcome": "succeeded",
        "greenroom.batch.requests": 2,
        "greenroom.batch.rows": 2,
        "greenroom.batch.reason": "delay_expired",
        "greenroom.batch.instance": 0,
        "greenroom.queue_seconds": 0.03,
        "greenroom.collect_seconds": 0,
        "greenroom.compute_seconds": 0.1,
        "greenroom.split_seconds": 0,
    }


async def test_functions_maps_streams_and_sequences_join_the_trace(spans):
    @gr.batched
    def double(items):
        return [2 * item for item in items]

    def twice(batch):
        yield batch
        yield batch

    stateful = gr.ModelConfig(max_batch_size=2, sequence_batching=gr.SequenceBatching())
    async with serving(twice, batching()) as (engine, streaming):
        steps = await engine.load("s", lambda batch: batch, stateful)
        with spans.under("function"):
            assert await double(1) == 2
        with spans.under("map"):
            assert [result async for result in double.map([2])] == [4]
        with spans.under("stream"):
            async with streaming.stream(rows(1)) as responses:
                assert len([response async for response in responses]) == 2
        async with steps.sequence("talk") as sequence:
            for name in "step 1", "step 2":
                with spans.under(name):
                    await sequence.infer(rows(1))
    for caller in "function", "map", "stream", "step 1", "step 2":
        span = spans.child_of(caller)
        assert (span.attributes["greenroom.outcome"], len(span.links)) == ("succeeded", 1)
    assert span.attributes["greenroom.sequence.id"] == "talk"


@pytest.mark.looptime
async def test_a_generation_has_one_span_with_its_tokens_and_links_only_its_first_step(spans):
    from generation import scripted

    async with scripted.serving() as (_, llm, _):
        with spans.under("generate"):
            await llm.generate([1, 2, 3], scripted.greedy(5))
        with spans.under("stream"):
            async with llm.stream([1, 2], scripted.greedy(2)) as chunks:
                [chunk async for chunk in chunks]
    tokens = [
        [span.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")]
        for span in map(spans.child_of, ["generate", "stream"])
    ]
    assert tokens == [[3, 5], [2, 2]]
    assert [milliseconds(span) for span in spans.named("batch m")] == [10, 10]


@pytest.mark.looptime
async def test_an_ensembles_steps_are_children_of_its_request(spans):
    steps = [gr.EnsembleStep("m", {"x": "x"}, {"y": "y"})]
    async with serving(Recorder(10), batching()) as (engine, _):
        config = gr.ModelConfig(max_batch_size=8, ensemble_scheduling=steps, **TYPED)
        outer = await engine.load("outer", config)
        with spans.under("caller"):
            await outer.infer(rows(1))
    assert spans.child_of("caller").name == "infer outer"
    assert spans.child_of("infer outer").name == "infer m"


@pytest.mark.looptime
async def test_only_the_guilty_request_is_an_error_and_no_message_is_exported(spans):
    async with serving(Recorder(10, poison=[9]), batching()) as (_, model):
        await asyncio.gather(*(at(0, model.infer, rows(n), request_id=n) for n in (1, 9)))
    by_id = {span.attributes["greenroom.request.id"]: span for span in spans.named("infer m")}
    assert by_id["1"].status.status_code is StatusCode.UNSET
    assert by_id["9"].status.description == "ModelError from ValueError"
    assert by_id["9"].attributes["error.type"] == "ModelError"
    batches = [(len(span.links), span.status.is_ok) for span in spans.named("batch m")]
    assert sorted(batches) == [(1, False), (1, True), (2, False)]
    assert not any("poison" in span.to_json() for span in spans.exporter.get_finished_spans())


@pytest.mark.looptime
async def test_refusals_timeouts_and_cancellations_have_spans(spans):
    async with serving(Recorder(100), batching()) as (_, model):
        gone = at(0, model.infer, rows(1), request_id="gone")
        late = at(10, model.infer, rows(1), request_id="late", queue_timeout=0.02)
        await at(20, model.infer, {}, request_id="wrong")
        await late
        gone.cancel()
    found = {
        span.attributes["greenroom.request.id"]: (
            span.attributes["greenroom.outcome"],
            span.attributes.get("error.type"),
            span.attributes.get("greenroom.queue_seconds"),
        )
        for span in spans.named("infer m")
    }
    assert found == {
        "gone": ("cancelled", None, 0),
        "late": ("failed", "QueueTimeout", 0.02),
        "wrong": ("refused", "InvalidRequest", None),
    }
    assert linked(spans.named("batch m")[0]) == [spans.named("infer m")[-1].context]


@pytest.mark.looptime
async def test_spans_are_recorded_only_while_asked_for():
    first, second = Spans(), Spans()
    async with serving(Recorder(10), batching()) as (_, model):
        await model.infer(rows(1))
        gr.record_spans(first.provider)
        call = at(0, model.infer, rows(1))
        await asyncio.sleep(0.001)
        with gr.record_spans(second.provider):
            await asyncio.gather(call, model.infer(rows(1)))
        await model.infer(rows(1))
    assert [s.attributes["greenroom.outcome"] for s in first.named("infer m")] == ["unfinished"]
    assert [s.attributes["greenroom.outcome"] for s in second.named("infer m")] == ["succeeded"]


async def test_opentelemetry_instrument_finds_an_entry_point_that_turns_spans_on():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"][group := "opentelemetry_instrumentor"]["greenroom"]
    instrumentor, spans = EntryPoint("greenroom", target, group).load(), Spans()
    try:
        instrumentor().instrument(tracer_provider=spans.provider, skip_dep_check=True)
        async with serving(Recorder(0), batching()) as (_, model):
            await model.infer(rows(1))
    finally:
        gr.record_spans().close()
    assert len(spans.named("infer m")) == 1


async def test_a_broken_sampler_fails_no_request(caplog):
    sampler = TraceIdRatioBased(1)
    sampler.should_sample = lambda *_: 1 / 0
    with gr.record_spans(TracerProvider(sampler, shutdown_on_exit=False)):
        async with serving(Recorder(0), batching()) as (_, model):
            assert (await model.infer(rows(1)))["y"] == 2
    assert "Recording a span failed" in caplog.text


async def test_an_http_call_joins_its_traceparent(spans):
    headers = [TRACEPARENT, TRACEPARENT[:-1] + "0", "nonsense"]
    async with serving(Recorder(0), batching(config=TYPED)) as (engine, _):
        async with direct(engine) as client:
            for value in headers:
                reply = await client.post(
                    "/v2/models/m/infer", json=BODY, headers={"TraceParent": value}
                )
                assert reply.status_code == 200
            with spans.under("the server's own span"):
                await client.post(
                    "/v2/models/m/infer", json=BODY, headers={"traceparent": TRACEPARENT}
                )
    joined, alone, inner = spans.named("infer m")  # The second was not sampled.
    assert (joined.context.trace_id, joined.parent.span_id, alone.parent) == (TRACE, PARENT, None)
    assert spans.child_of("the server's own span") is inner


async def test_grpc_calls_and_streams_join_their_traceparent(spans):
    from tritonclient.grpc import InferInput, aio

    inputs = [InferInput("x", [1, 1], "FP32").set_data_from_numpy(rows(1)["x"])]
    headers = {"traceparent": TRACEPARENT}

    async def one():
        yield {"model_name": "m", "inputs": inputs}

    async with serving(Recorder(0), batching(config=TYPED)) as (engine, _):
        async with gr.grpc_server(engine, port=0) as server:
            async with aio.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
                await client.infer("m", inputs, headers=headers)
                errors = [error async for _, error in client.stream_infer(one(), headers=headers)]
    assert errors == [None]
    parents = [(span.context.trace_id, span.parent.span_id) for span in spans.named("infer m")]
    assert parents == [(TRACE, PARENT)] * 2


def test_a_missing_api_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", None)
    with pytest.raises(ImportError, match="'otel' extra"):
        gr.record_spans()

import asyncio
import math
import re
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families

import greenroom as gr
from greenroom.observe.families import FAMILIES
from support import Recorder, at, batching, rows, serving


def parse(body, model="m"):
    """Values by name and then the values of other labels, read by the real parser."""
    found = {}
    for family in text_string_to_metric_families(body.decode()):
        for sample in family.samples:
            labels = dict(sample.labels)
            if labels.pop("model", model) == model and labels.pop("version", "1") == "1":
                key = " ".join([sample.name, *labels.values()])
                assert key not in found
                found[key] = sample.value
    return found


def scrape(engine, model="m"):
    return parse(gr.prometheus_collector(engine).exposition()[0], model)


def holds(found, expected):
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.looptime
async def test_tritons_names_have_tritons_meanings():
    config = batching(default_queue_policy=gr.QueuePolicy(max_queue_size=3))
    async with serving(Recorder(100, poison=[9]), config) as (engine, model):
        calls = [
            at(0, model.infer, rows(1)),
            at(30, model.infer, rows(2, 3)),
            at(31, model.infer, rows(4), queue_timeout=0.05),
            at(32, model.infer, rows(5)),
            at(33, model.infer, rows(6)),
            at(300, model.infer, rows(9)),
        ]
        await asyncio.sleep(0.04)
        busy = {"nv_inference_pending_request_count": 3, "greenroom_running_requests": 1}
        holds(scrape(engine), busy | {"greenroom_instances busy": 1, "greenroom_pending_bytes": 20})
        calls.pop(3).cancel()
        await asyncio.gather(*calls)
        found = scrape(engine)
    holds(
        found,
        {
            "nv_inference_request_success": 2,
            "nv_inference_request_failure REJECTED": 1,
            "nv_inference_request_failure CANCELED": 1,
            "nv_inference_request_failure BACKEND": 1,
            "nv_inference_request_failure OTHER": 0,
            "nv_inference_count": 3,
            "nv_inference_exec_count": 2,
            "nv_inference_request_duration_us": 270_000,
            "nv_inference_queue_duration_us": 70_000,
            "nv_inference_compute_infer_duration_us": 200_000,
            "nv_inference_request_summary_us 0.5": 100_000,
            "nv_inference_request_summary_us 0.99": 170_000,
            "nv_inference_queue_summary_us 0.99": 70_000,
            "nv_inference_request_summary_us_count": 2,
            "greenroom_refusals_total QueueFull": 1,
            "greenroom_batches_total no_delay": 3,
            "greenroom_batch_rows_bucket 1.0": 2,
            "greenroom_batch_rows_bucket 2.0": 3,
            "greenroom_request_duration_seconds_bucket 0.05": 0,
            "greenroom_request_duration_seconds_bucket 0.1": 1,
            "greenroom_request_duration_seconds_bucket +Inf": 2,
            "greenroom_busy_seconds_total": 0.2,
            "greenroom_model_ready": 1,
        },
    )
    assert not [name for name in found if name.startswith("nv_") and "_total" in name]


@pytest.mark.looptime
async def test_totals_survive_a_reload_and_quantiles_forget():
    async with serving(Recorder(100), batching()) as (engine, model):
        await model.infer(rows(1))
        await engine.load("m", Recorder(10), batching())
        await asyncio.sleep(61)
        assert math.isnan(scrape(engine)["nv_inference_request_summary_us 0.5"])
        await model.infer(rows(1))
        expected = {"nv_inference_request_success": 2, "nv_inference_request_summary_us 0.99": 1e4}
        holds(scrape(engine), expected)


@pytest.mark.looptime
async def test_a_model_that_drains_beside_its_successor_is_not_listed_twice():
    async with serving(Recorder(100), batching()) as (engine, model):
        call = at(0, model.infer, rows(1))
        await asyncio.sleep(0.01)
        unloading = asyncio.create_task(engine.unload("m"))
        await asyncio.sleep(0.01)
        await engine.load("m", Recorder(100), batching())
        assert scrape(engine)["greenroom_model_ready"] == 1
        await asyncio.gather(call, unloading)


@pytest.mark.looptime
async def test_the_cache_and_sequences_have_metrics():
    cached = batching(config={"response_cache": gr.ResponseCache()})
    stateful = gr.ModelConfig(
        max_batch_size=1, sequence_batching=gr.SequenceBatching(direct=gr.Direct())
    )
    async with serving(Recorder(10), cached) as (engine, model):
        for _ in range(3):
            await model.infer(rows(1))
        holds(
            scrape(engine), {"nv_cache_num_hits_per_model": 2, "nv_cache_num_misses_per_model": 1}
        )
        steps = await engine.load("s", Recorder(10), stateful)
        await steps.infer(rows(1), sequence_id=1, start=True)
        waiting = at(0, steps.infer, rows(1), sequence_id=2, start=True, end=True)
        await asyncio.sleep(0.001)
        expected = {
            "greenroom_sequences": 2,
            "greenroom_sequence_backlog": 1,
            "greenroom_sequence_slots used": 1,
            "greenroom_sequence_slots free": 0,
            "nv_inference_pending_request_count": 1,
        }
        holds(scrape(engine, "s"), expected)
        steps.cancel_sequence(1)
        await waiting


@pytest.mark.looptime
async def test_a_language_model_has_tokens_blocks_and_the_time_to_its_first_token():
    from generation import scripted

    async with scripted.serving() as (engine, llm, _):
        async with llm.stream([1, 2, 3, 4, 5], scripted.greedy(3)) as chunks:
            await anext(chunks)
            holds(scrape(engine), {"greenroom_kv_blocks used": 2, "greenroom_kv_blocks free": 62})
            [chunk async for chunk in chunks]
        expected = {
            "greenroom_llm_tokens_total prompt": 5,
            "greenroom_llm_tokens_total generated": 3,
            "greenroom_kv_blocks used": 0,
            "nv_inference_first_response_histogram_ms_bucket 5.0": 0,
            "nv_inference_first_response_histogram_ms_bucket 10.0": 1,
            "nv_inference_first_response_histogram_ms_sum": 10,
        }
        holds(scrape(engine), expected)


@pytest.mark.looptime
async def test_only_the_latency_histogram_has_a_priority_and_only_where_there_are_levels():
    async with serving(Recorder(100), batching(priority_levels=2)) as (engine, model):
        await asyncio.gather(*(model.infer(rows(1), priority=level) for level in (1, 2, 0)))
        await at(150, model.infer, rows(1), priority=1)
        body = gr.prometheus_collector(engine).exposition()[0]
    name = "greenroom_request_duration_seconds"
    expected = {f"{name}_count 1": 2, f"{name}_count 2": 2, f"{name}_sum 1": 0.2}
    holds(parse(body), expected | {f"{name}_count": None, "nv_inference_request_success": 4})
    labelled = [line for line in body.decode().splitlines() if "priority=" in line]
    assert all(line.startswith(name) for line in labelled)


async def test_a_name_stays_a_label():
    name = 'a"} 1\nevil{x="\\/load 1'
    async with gr.Engine(trace_capacity=0) as engine:
        await (await engine.load(name, Recorder(0), batching())).infer(rows(1))
        await engine.load("\udcff", Recorder(0))
        assert scrape(engine, name)["nv_inference_request_success"] == 1
        assert scrape(engine, "?")["nv_inference_request_success"] == 0


async def test_a_services_own_registry_scrapes_from_its_thread_under_load():
    engine, registry = gr.Engine(), CollectorRegistry()
    Counter("own", "The service's", registry=registry).inc()
    registry.register(gr.prometheus_collector(engine))
    assert parse(generate_latest(registry))["own_total"] == 1
    with pytest.raises(ValueError, match="nv_inference_count"):
        registry.register(gr.prometheus_collector(engine))
    server, thread = start_http_server(0, "127.0.0.1", registry)
    counts = []
    try:
        async with engine, httpx.AsyncClient(trust_env=False) as client:
            model = await engine.load("m", lambda batch: batch, batching())
            for _ in range(3):
                load = asyncio.gather(*(model.infer(rows(1)) for _ in range(300)))
                reply = await client.get(f"http://127.0.0.1:{server.server_port}")
                counts.append(parse(reply.content)["nv_inference_request_success"])
                await load
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    assert 0 <= counts[0] <= 300 <= counts[1] <= 600 <= counts[2] <= 900


def test_a_missing_client_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match="'metrics' extra"):
        gr.prometheus_collector(gr.Engine())


def test_the_page_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    listed = set(re.findall(r"`((?:nv|greenroom)_\w+?)(?:_total)?`", page))
    stages = "request|queue|compute_input|compute_infer|compute_output"
    assert listed == {
        re.sub(f"_({stages})_(?=(duration|summary)_us)", "_STAGE_", n) for n in FAMILIES
    }


@pytest.mark.looptime
async def test_quantiles_go_with_their_model():
    async with serving(Recorder(500), batching()) as (engine, model):
        await model.infer(rows(1))
        await engine.unload("m")
        await (await engine.load("m", Recorder(1), batching())).infer(rows(1))
        assert scrape(engine)["nv_inference_request_summary_us 0.99"] == 1000


def test_a_wrong_argument_is_refused_at_once():
    with pytest.raises(gr.ConfigError, match="not a type"):
        gr.prometheus_collector(gr.Engine)
    with pytest.raises(gr.ConfigError, match="takes a TracerProvider"):
        gr.record_spans(gr.Engine())

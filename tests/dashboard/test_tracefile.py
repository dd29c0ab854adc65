"""The trace file, and `greenroom trace`."""

import codecs
import gzip
import json
import signal
import socket
import subprocess
import sys
from collections import Counter

import httpx
import numpy as np
import pytest
from msgspec.structs import replace

import greenroom as gr
import probes
from dashboard.scene import FIXTURE, MARKUP, SECRET, VIEWS, ask, batch_of, saved_app, wide
from greenroom.cli.main import main
from greenroom.observe import tracefile
from greenroom_actors.core.request import make_options
from support import Recorder, at, batching, rows, serving


async def test_a_version_1_file_still_opens():
    app = saved_app(FIXTURE)
    views = {view: await ask(app, view) for view in VIEWS}
    names = [model["name"] for model in views["overview"]["models"]]
    assert names == ["embed", MARKUP, "listen", "chat"]
    assert [finding["rule"] for finding in views["findings"]["findings"]] == ["useless_delay"]
    assert (await ask(app, "request", id="e4"))["text"].splitlines()[:2] == [
        "Request 'e4' to 'embed': succeeded after 200.00 ms.",
        "  Waited 100.00 ms because every instance that could run it was busy.",
    ]
    assert (await batch_of(app, "narrow"))["next"]["shapes"] == "x float32[1, 3]"


@pytest.mark.looptime
async def test_a_trace_holds_what_a_replay_needs(tmp_path):
    limits = {2: gr.QueuePolicy(max_queue_size=1, default_timeout=0.5)}
    config = batching(4, 2, priority_levels=2, priority_queue_policy=limits, max_queue_delay=0.01)
    async with serving(Recorder(), config) as (engine, model):
        await at(5, model.infer, rows(1, 2), priority=1, queue_timeout=0.25, request_id=2**64 - 1)
        calls = [at(200, model.infer, wide(3), request_id=f"\ud800{n}") for n in range(2)]
        [await call for call in calls]
        engine.save_trace(tmp_path / "trace.json.gz")
    trace = tracefile.load(tmp_path / "trace.json.gz")
    (model,), (first, second), (refusal,) = trace.models, trace.requests, trace.refusals
    assert model.settings.batching.config() == config.dynamic_batching
    assert (model.settings.instances, model.settings.max_batch_size) == (2, 4)
    assert (first.id, first.arrived_ns, first.priority) == (2**64 - 1, 5e6, 1)
    assert (first.timeout_ns, trace.forms[first.form].rows, second.level) == (250e6, 2, 2)
    assert trace.forms[first.form].key != trace.forms[second.form].key
    assert (refusal.failure, refusal.at_ns, refusal.form) == ("QueueFull", 200e6, second.form)
    assert [(b.number, b.started_ns, b.split_ns) for b in trace.batches] == [
        (first.batch, 15e6, 115e6),
        (second.batch, 210e6, 310e6),
    ]


@pytest.mark.looptime
async def test_a_trace_holds_no_payload(tmp_path):
    async def model(batch):
        raise ValueError(f"cannot take {batch['x']}")

    inputs = [gr.Input("x", "FP32", [-1]), gr.Input("size", "INT32", [1], is_shape_tensor=True)]
    async with serving(model, batching(config={"inputs": inputs})) as (engine, handle):
        request = wide(2) | {"size": np.array([SECRET], np.int32)}
        _, error = await at(0, handle.infer, request, cache_salt=str(SECRET))
        engine.save_trace(tmp_path / "trace.json")
    saved = json.loads((tmp_path / "trace.json").read_text()) | {"unix_time": 0, "actors": []}
    assert str(SECRET) in str(error.__cause__) and str(SECRET) not in str(saved)
    assert saved["requests"][0]["failure"] == "ModelError from ValueError"


@pytest.mark.looptime
async def test_the_ring_keeps_no_text_of_a_callers_in_memory():
    secret = str(SECRET) * 100
    async with serving(Recorder(), batching()) as (engine, model):
        options = replace(make_options(cache_salt=secret), parameters=secret)
        await model.submit(rows(1), options).reply
        assert str(SECRET) not in repr(probes.trace(engine))


@pytest.mark.skipif(sys.platform == "win32", reason="has no such modes")
def test_a_private_file_stays_private_when_it_is_saved_over(tmp_path):
    (path := tmp_path / "trace.json").touch(0o600)
    tracefile.save(tracefile.load(FIXTURE), path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tracefile.files, "MAX_BYTES", 10_000)
    (path := tmp_path / "large.gz").write_bytes(gzip.compress(b" " * 10_001))
    with pytest.raises(tracefile.TraceFileError, match="more than 10,000 bytes"):
        tracefile.load(path)


async def test_saving_says_what_is_wrong(tmp_path):
    async with serving(Recorder(0), batching(np.int64(4), max_queue_delay=np.float32(1))) as made:
        with pytest.raises(FileNotFoundError, match=r"absent.trace\.json"):
            made[0].save_trace(tmp_path / "absent" / "trace.json")
        made[0].save_trace(tmp_path / "trace.json")
    assert tracefile.load(tmp_path / "trace.json").models[0].settings.max_batch_size == 4
    with pytest.raises(gr.Unavailable):
        made[0].save_trace(tmp_path / "late.json")
    async with gr.Engine(trace_capacity=0) as engine:
        with pytest.raises(gr.ConfigError, match="trace is off"):
            engine.save_trace(tmp_path / "off.json")
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text) | {"a later field": 1}).encode(),
    ],
)
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, resave):
    (tmp_path / "again").write_bytes(resave(FIXTURE.read_text()))
    assert tracefile.load(tmp_path / "again") == tracefile.load(FIXTURE)


def changed(**fields):
    return json.dumps(json.loads(FIXTURE.read_text()) | fields).encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: None, "No such file"),
        (lambda: b"", "not a whole greenroom trace"),
        (lambda: FIXTURE.read_bytes()[:500], "not a whole greenroom trace"),
        (lambda: gzip.compress(FIXTURE.read_bytes())[:500], "not a whole greenroom trace"),
        (lambda: b"\x80\x04K\x01.", "not a whole greenroom trace"),
        (lambda: b'{"traceEvents": []}', "JSON, but not a greenroom trace"),
        (lambda: changed(version=2), "version 2, and this greenroom reads version 1"),
        (lambda: changed(now_ns="soon"), "now_ns"),
        (lambda: changed(forms=[]), "refers to form"),
        (lambda: changed(batches=[]), "refers to batch"),
        (lambda: changed(requests=[]), "refers to request"),
        (lambda: changed(memories={}), "refers to the memory of"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, capsys, content, words):
    if content() is not None:
        (tmp_path / "bad").write_bytes(content())
    assert main(["trace", str(tmp_path / "bad"), "--port", "0"]) == 1
    assert words in capsys.readouterr().err


def test_the_export_has_nested_slices_on_named_tracks(tmp_path):
    assert main(["trace", str(FIXTURE), "--perfetto", str(tmp_path / "out.json")]) == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    names = {e.get("tid", e["pid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = {}
    for event in events:
        if event["ph"] != "M":
            tracks.setdefault((names[event["pid"]], names[event["tid"]]), []).append(event)
    slices = [(e["name"], e["ts"], e["dur"]) for e in tracks["embed/1", "instance 0"]]
    assert slices[:3] == [("batch of 4", 0, 1e5), ("compute", 0, 1e5), ("batch of 1", 1e5, 1e5)]
    requests = tracks["embed/1", "requests"]
    (span,) = [e["id2"] for e in requests if e.get("args", {}).get("id") == "e4"]
    assert [(e["ph"], e["name"], e["ts"]) for e in requests if e["id2"] == span] == [
        ("b", "request", 0),
        ("b", "instance_busy", 0),
        ("e", "instance_busy", 1e5),
        ("e", "request", 2e5),
    ]
    phases = Counter(event["ph"] for event in events)
    assert phases["b"] == phases["e"] and phases["i"] == 1


def test_the_command_refuses_what_it_cannot_do(tmp_path, capsys):
    (trace := tmp_path / "trace.json").write_bytes(FIXTURE.read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for arguments, words in [
            (["trace", trace, "--port", port], "Choose another with --port"),
            (["demo", "--dashboard", "--port", port], "Choose another with --port"),
            (["trace", trace, "--host", ":::", "--port", "0"], "Choose another with --host"),
            (["trace", trace, "--host", "é" * 70, "--port", "0"], "is not an address"),
            (["tune", trace, "--svg", trace], "is the trace itself"),
            (["trace", trace, "--perfetto", trace / "out"], "trace.json/out'"),
            (["trace", trace, "--perfetto", trace], "is the trace itself"),
            (["trace", trace, "--perfetto", tmp_path / "no" / "out"], "No such file"),
            (["trace", trace, "--perfetto", "out", "--port", "0"], "leave out --host and --port"),
            (["demo", "--port", "0"], "only with --dashboard"),
            (["demo", "--dashboard", "--callers", "2"], "only without --dashboard"),
        ]:
            assert main(list(map(str, arguments))) != 0
            assert words in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_serves_a_file_until_ctrl_c():
    command = [sys.executable, "-m", "greenroom", "trace", FIXTURE, "--port", "0"]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as server:
        try:
            url = server.stdout.readline().split()[4]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("api/overview").json()["file"] == "trace-v1.json"
                assert http.get("", headers={"host": "elsewhere.test"}).status_code == 400
        finally:
            server.send_signal(signal.SIGINT)
        assert url.startswith("http://127.0.0.1:")
        assert (server.stderr.read(), server.wait()) == ("", 130)

"""`greenroom serve` as a process of its own, with Triton's and OpenAI's own clients."""

import argparse
import dataclasses
import json
import os
import queue
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import trustme
from tritonclient.utils import InferenceServerException

import greenroom as gr
from encoders import checkpoints
from generation import tiny
from greenroom.cli.commands import serve
from greenroom.cli.main import main
from greenroom.server.run.sources import choose_loader
from repository.building import BATCHED, DECOUPLED, X_TO_Y, chain, each, python, scaling_onnx, write

FREE_PORTS = ["--http-port", "0", "--grpc-port", "0"]

COUNT = python("""
def execute(self, requests):
    for request in requests:
        for number in range(3):
            request.get_response_sender().send(answer([[number]]), FINAL if number == 2 else 0)
""")
# It goes on once the test has made the file "go" beside it.
WAITS = python("""
def execute(self, requests):
    import pathlib, time
    folder = pathlib.Path(pb_utils.get_model_dir())
    (folder / "entered").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    return [answer(x_of(request)) for request in requests]
def finalize(self):
    print("finalized", flush=True)
""")


class Served:
    def __init__(self, process):
        self.process = process
        self.lines = []
        for line in process.stdout:
            self.lines.append(line.rstrip())
            if line.startswith("HTTP"):
                break
        assert self.lines and self.lines[-1].startswith("HTTP"), self.lines
        places = dict(line.split(maxsplit=1) for line in self.lines)
        self.url, self.grpc_address = places["HTTP"], places.get("gRPC")

    def client(self, kind):
        address = self.grpc_address if kind is triton_grpc else self.url.removeprefix("http://")
        return kind.InferenceServerClient(address)

    def infer(self, kind, name, value, **options):
        with self.client(kind) as client:
            return client.infer(name, inputs(kind, value), **options).as_numpy("y").item()


@contextmanager
def serving(*arguments, **variables):
    command = [sys.executable, "-m", "greenroom", "serve", *map(str, arguments), *FREE_PORTS]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            yield Served(process)
        finally:
            process.kill()


def key():
    return {"authorization": "Bearer secret"}  # A new one, since Triton's client writes to it.


def inputs(kind, value):
    tensor = kind.InferInput("x", [1, 1], "FP32")
    tensor.set_data_from_numpy(np.full((1, 1), value, np.float32))
    return [tensor]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {
        "double/1/model.onnx": scaling_onnx(2),
        "add/1/model.py": each("x + json.loads(request.parameters()).get('add', 1)"),
        "add/config.pbtxt": BATCHED,
        "both/config.pbtxt": chain("double", "add"),
        "count/1/model.py": COUNT,
        "count/config.pbtxt": BATCHED + DECOUPLED,
        "relay/config.pbtxt": chain("count", "double"),
        "broken/1/model.py": "1 / 0",
    }
    return write(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(root):
    flags = "--model-control", "--dashboard", "--max-body-bytes", 2000
    with serving(root, *flags, GREENROOM_API_KEY="secret") as served:
        yield served


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def kind(request):
    return request.param


def test_it_listens_on_loopback_and_lists_its_models(server):
    assert server.url.startswith("http://127.0.0.1:") and server.grpc_address.startswith(
        "127.0.0.1:"
    )
    assert server.lines[:2] == ["READY       add version 1", "READY       both version 1"]
    assert server.lines[2].startswith("UNAVAILABLE broken: ") and "ZeroDivision" in server.lines[2]


def test_an_ensemble_runs_and_describes_itself(server, kind):
    assert server.infer(kind, "both", 3, headers=key()) == 7
    assert server.infer(kind, "both", 3, headers=key(), parameters={"add": 10}) == 16
    as_json = {"as_json": True} if kind is triton_grpc else {}
    with server.client(kind) as client:
        assert client.is_server_ready() and client.is_model_ready("both", headers=key())
        assert not client.is_model_ready("broken", headers=key())
        assert client.get_model_metadata("both", headers=key(), **as_json)["platform"] == "ensemble"
        config = client.get_model_config("both", headers=key(), **as_json)
    steps = config.get("config", config)["ensemble_scheduling"]["step"]
    assert [step["model_name"] for step in steps] == ["double", "add"]


def test_a_decoupled_ensemble_streams_over_grpc(server):
    results = queue.Queue()
    with server.client(triton_grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result), headers=key())
        client.async_stream_infer("relay", inputs(triton_grpc, 0))
        assert [results.get(timeout=60).as_numpy("y").item() for _ in range(3)] == [0, 2, 4]


def test_clients_load_and_unload_models_but_none_outside(server, root, kind):
    name = f"new_{kind.__name__[-4:]}"
    write(root, {f"{name}/3/model.onnx": scaling_onnx(5)})
    with server.client(kind) as client:
        client.load_model(name, headers=key())
        assert server.infer(kind, name, 1, headers=key(), model_version="3") == 5
        client.unload_model(name, headers=key())
        assert not client.is_model_ready(name, headers=key())
        with pytest.raises(InferenceServerException, match=r"No repository has|no route"):
            client.load_model(f"../{root.name}/{name}", headers=key())
        with pytest.raises(InferenceServerException, match="ZeroDivisionError") as caught:
            client.load_model("broken", headers=key())
    assert "Traceback" not in str(caught.value)


def test_the_key_guards_inference(server, kind):
    with pytest.raises(InferenceServerException, match="API key is missing"):
        server.infer(kind, "both", 3)


def test_the_key_guards_the_dashboard_too(server):
    def status(path, **options):
        return httpx.get(server.url + path, follow_redirects=True, **options).status_code

    for path in "/dashboard", "/dashboard/", "/dashboard/static/main.js":
        assert [status(path), status(path, auth=("me", "wrong"))] == [401, 401]
        assert [status(path, auth=("me", "secret")), status(path, headers=key())] == [200, 200]


def test_a_limit_flag_is_enforced(server):
    reply = httpx.post(f"{server.url}/v2/models/both/infer", content=b" " * 2001, headers=key())
    assert (reply.status_code, "2,000" in reply.text) == (413, True)


@contextmanager
def busy_server(folder, kind, *flags):
    """A server that has had SIGTERM while an ensemble's request is inside its first step."""
    files = {
        "waits/1/model.py": WAITS,
        "waits/config.pbtxt": BATCHED,
        "add/1/model.py": each("x + 1"),
    }
    write(folder, files | {"both/config.pbtxt": chain("waits", "add")})
    with ThreadPoolExecutor() as threads, serving(folder, *flags) as server:
        call = threads.submit(server.infer, kind, "both", 1)
        wait_for((folder / "waits/1/entered").exists)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(server.url))
        yield server, call


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def test_sigterm_stops_listening_and_finishes_the_work_in_hand(tmp_path, kind):
    with busy_server(tmp_path, kind) as (server, call):
        (tmp_path / "waits/1/go").touch()
        assert call.result(60) == 2
        assert (server.process.wait(60), server.process.stdout.read()) == (0, "finalized\n")


def test_one_signal_waits_for_a_body_that_is_arriving_and_none_for_a_batch(tmp_path):
    config = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 500000000 }"
    write(tmp_path, {"m/1/model.py": each("x + 1"), "m/config.pbtxt": X_TO_Y + config})
    with serving(tmp_path, "--no-grpc") as server:

        def body():
            yield b'{"x": '
            httpx.get(f"{server.url}/v2")  # By its reply, the server has the other's head.
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: refuses_connections(server.url))
            yield b"1}"

        reply = httpx.post(f"{server.url}/v2/models/m/generate", content=body(), timeout=60)
        assert (reply.status_code, reply.json().get("y")) == (200, 2)
        assert server.process.wait(60) == 0


def test_what_outlasts_the_grace_is_told_so(tmp_path):
    with busy_server(tmp_path, triton_http, "--grace", 0.1) as (server, call):
        error = call.exception(60)
        assert (error.status(), "did not finish within 0.1 s" in str(error)) == ("503", True)
        (tmp_path / "waits/1/go").touch()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("hook", ["execute", "finalize"])
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["blocked", "holding the GIL"])
def test_a_second_signal_stops_it_whatever_a_model_does(tmp_path, hook, library):
    hang = f"""
def {hook}(self, *arguments):
    import ctypes, signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("stuck", flush=True)
    ctypes.{library}(None).sleep(600)
"""
    source = python(hang if hook == "execute" else "def execute(self, requests): pass" + hang)
    write(tmp_path, {"m/1/model.py": source, "m/config.pbtxt": X_TO_Y})
    with ThreadPoolExecutor() as threads, serving(tmp_path, "--no-grpc", "--grace", 999) as server:
        if hook == "execute":
            threads.submit(httpx.post, f"{server.url}/v2/models/m/generate", json={"x": 1})
        else:
            server.process.terminate()
        assert server.process.stdout.readline() == "stuck\n"
        if hook == "execute":
            server.process.terminate()
            wait_for(lambda: not catches(server.process, signal.SIGTERM))
        server.process.terminate()
        assert server.process.wait(20) == -signal.SIGTERM


def catches(process, number):
    """Linux only. Two signals that are sent before the first is handled would count as one."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1


def test_on_loopback_with_no_key_every_route_answers_only_to_known_names(root):
    flags = "--no-grpc", "--dashboard", "--model-control", "--allow-host", "Proxy.example"
    sent = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]})
    local = ["localhost", "LocalHost:80", "127.0.0.2", "[::1]:8700", "proxy.example:443"]
    foreign = ["rebound.example:8700", "localhost.test", "127.0.0.1.test", "[::2]:1", ""]
    with serving(root, *flags, "--load-model", "double") as server:
        for host in local + foreign:
            head = f"POST /v2/models/double/infer HTTP/1.1\r\nhost: {host}\r\n"
            request = f"{head}content-length: {len(sent)}\r\n\r\n{sent}".encode()
            with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
                client.sendall(request)
                assert client.recv(12)[-3:] == (b"200" if host in local else b"400"), host
        with httpx.Client(base_url=server.url, headers={"host": foreign[0]}) as client:
            assert client.post("/v2/repository/models/double/unload").status_code == 400
            for path in "/dashboard/", "/metrics", "/v1/models", "/health":
                assert client.get(path).status_code == 400
                assert client.get(path, headers={"host": "localhost"}).status_code == 200


def test_with_a_key_any_name_will_do(server):
    assert httpx.get(f"{server.url}/v2", headers=key() | {"host": "a.example"}).status_code == 200


def test_one_file_is_served_under_its_own_name_on_uvloop(tmp_path):
    with serving(
        write(tmp_path, {"own.py": each("x")}) / "own.py", "--no-grpc", "--dashboard"
    ) as server:
        assert (server.infer(triton_http, "own", 3), server.grpc_address) == (3, None)
        # libuv wakes its loop with one of these, and asyncio's own loop with a socket.
        held = Path(f"/proc/{server.process.pid}/fd").iterdir()
        assert "anon_inode:[eventfd]" in [file.resolve().name for file in held]
        assert httpx.post(f"{server.url}/v2/repository/models/own/unload").status_code == 403
        for host, status in ("localhost", 200), ("rebound.example", 400):
            assert (
                httpx.get(f"{server.url}/dashboard/", headers={"host": host}).status_code == status
            )


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "room"]
TEXTS = ["green", "green room red red", "room " * 50]


def tiny_embedder(folder, pooling, kinds=("Transformer", "Pooling", "Normalize")):
    """Gives each text's token states, computed alone."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    (model := transformers.BertModel(config).eval()).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    paths = "", "1_Pooling", "2"
    modules = [
        {"type": f"sentence_transformers.models.{k}", "path": p} for k, p in zip(kinds, paths)
    ]
    settings = {"modules.json": modules, "1_Pooling/config.json": pooling}
    settings["sentence_bert_config.json"] = {"max_seq_length": 16}
    write(folder, {name: json.dumps(value) for name, value in settings.items()})
    options = {"truncation": True, "max_length": 16, "return_tensors": "pt"}
    return [model(**tokenizer(text, **options))[0][0].detach().numpy() for text in TEXTS]


def tiny_language_model(folder, prompt):
    """Gives the words that transformers writes with the checkpoint's own settings."""
    words = [*WORDS, *(f"w{n}" for n in range(tiny.VOCABULARY - 8))]
    model = tiny.build(tiny.CONFIGS["gpt2"](), folder)
    vocabulary = {word: at for at, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 0.2}
    checkpoints.edit(folder / "generation_config.json", **settings)
    (expected,) = tiny.generate(model, prompt, 6, repetition_penalty=0.2)
    assert [expected] != tiny.generate(model, prompt, 6)
    return [words[token] for token in expected]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_several_sources_are_each_served_as_their_kind(tmp_path, root):
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    means = [states.mean(axis=0) for states in tiny_embedder(tmp_path / "embed", pooling)]
    checkpoints.classifier(tmp_path / "rank")
    checkpoints.classifier(tmp_path / "mood", labels=3)
    words = tiny_language_model(tmp_path / "gpt", prompt := [5, 6, 7])
    sources = [tmp_path / name for name in ("embed", "rank", "mood", "gpt")]
    with serving(*sources, root, "--load-model", "double") as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            data = client.embeddings.create(model="embed", input=TEXTS).data
            reply = client.completions.create(model="gpt", prompt=prompt, max_tokens=6)
        for name, kind in ("rank", "reranker"), ("mood", "classifier"):
            assert list(httpx.get(f"{server.url}/models/{name}/info").json()["model_type"]) == [
                kind
            ]
        assert server.infer(triton_grpc, "double", 2) == 4
    expected = [mean / np.linalg.norm(mean) for mean in means]
    np.testing.assert_allclose([item.embedding for item in data], expected, atol=1e-3)
    assert reply.choices[0].text.split() == words


def test_every_option_of_a_language_model_has_a_flag():
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    names = {field.name for field in dataclasses.fields(gr.LLM)} - {"source", "kv_cache"}
    names |= {f"kv_cache_{field.name}" for field in dataclasses.fields(gr.KVCache)}
    assert names - vars(parser.parse_args(["x"])).keys() == set()


async def test_flags_reach_the_models_that_have_them(tmp_path, caplog):
    async def load(*arguments):
        serve.add_arguments(parser := argparse.ArgumentParser())
        await choose_loader(parser.parse_args(list(map(str, arguments))))(engine)

    checkpoints.classifier(rank := tmp_path / "rank")
    tiny.build(tiny.CONFIGS["gpt2"](), gpt := tmp_path / "gpt")
    flags = [
        "--kv-cache-max-tokens",
        "48",
        "--kv-cache-tokens-per-block",
        "4",
        "--max-seq-len",
        "20",
    ]
    flags += "--max-pending-requests", 1, "--speculative", 'lookahead:{"adaptive": false}'
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="--speculative does not apply to embedders"):
            await load(rank, *flags)
        with caplog.at_level("INFO", "greenroom"):
            await load(rank, gpt, *flags)
        assert "'gpt' holds 48 tokens. One request may have 20" in caplog.text
        llm = engine.handle("gpt")
        async with llm.stream([5, 6] * 4, gr.Sampling(logit_bias={5: 99})) as chunks:
            with pytest.raises(gr.QueueFull):
                await llm.generate([5])
            assert sum([len(chunk.token_ids) async for chunk in chunks]) == 12
        assert engine.stats().models["gpt"].generation.draft_steps


def test_named_origins_may_call_and_the_request_log_holds_no_content(root, capfd):
    flags = "--cors-origin", "https://App.example/", "--log-requests", "--api-key", "secret"
    with serving(root / "add/1/model.py", *flags, "--no-grpc") as server:
        url, origin = f"{server.url}/v1/completions", {"origin": "https://app.example"}
        asks = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        assert httpx.options(url, headers=origin | asks).status_code == 200
        assert httpx.options(url, headers={"origin": "https://b.example"} | asks).status_code == 400
        reply = httpx.post(f"{url}?q=private", json={"prompt": "private"}, headers=origin | key())
        assert reply.headers["access-control-allow-origin"] == origin["origin"]
        httpx.get(f"{server.url}/a%0Ab")
        server.process.terminate()
        server.process.wait()
    lines = [line for line in capfd.readouterr().err.splitlines() if "greenroom.requests" in line]
    assert "method='POST' path='/v1/completions' status=400" in lines[2]
    assert "path='/a\\nb' status=401" in lines[3]
    assert not any(word in line for line in lines for word in ("private", "secret"))


def test_files_take_the_names_that_are_given(root):
    files = root / "double/1/model.onnx", root / "add/1/model.py"
    with serving(*files, "--name", "org/twice", "--name", "plus", "--no-grpc") as server:
        assert [server.infer(triton_http, name, 3) for name in ("org/twice", "plus")] == [6, 4]


@pytest.mark.parametrize("flags", [[], ["--max-batch-size", 4, "--latency-target", "1=30"]])
def test_a_file_has_no_triton_config_so_a_priority_counts(root, flags):
    files, names = (root / "double/1/model.onnx", root / "add/1/model.py"), ["twice", "plus"]
    with serving(*files, *(f"--name={name}" for name in names), "--no-grpc", *flags) as server:
        assert [server.infer(triton_http, name, 3, priority=2) for name in names] == [6, 4]
        metrics = httpx.get(f"{server.url}/metrics").text
        config = httpx.get(f"{server.url}/v2/models/twice/config").json()
    assert all(f'count{{model="{name}",priority="2"' in metrics for name in names)
    assert config["dynamic_batching"]["default_priority_level"] == 16  # Triton would refuse 0.


@pytest.fixture
def fails(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(
        write(tmp_path, {"models/m/1/model.py": each("x"), "models/m/config.pbtxt": X_TO_Y})
    )
    write(tmp_path, {"bad/m/1/model.onnx": "", "empty/notes.txt": "", "empty/notes.GGUF": ""})

    def fails(*arguments):
        assert main(["serve", *FREE_PORTS, *map(str, arguments)]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return fails


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["modles"], "'modles' does not exist"),
        (["models/absent"], "does not exist"),
        (["other/absent.onnx"], "does not exist"),
        (["other/absent.gguf"], "does not exist"),
        (["empty/notes.GGUF", "--quantize", "int4"], "is no GGUF file"),
        (["models", "--quantize", "int8"], "--quantize does not apply to a repository"),
        (["models/m"], "give the folder above it"),
        (["models/m/config.pbtxt"], "give the folder above it"),
        (["empty"], "There is no model to serve"),
        (["empty/notes.txt"], "Model files end in .onnx"),
        (["bad"], "No model of"),
        (["bad/m/1/model.onnx"], "ONNX Runtime cannot load"),
        (["models", "--load-model", "n"], "has no model named 'n'"),
        (["models", "--device", "cpu"], "--device does not apply to a repository"),
        (["models/m/1/model.py", "--model-control"], "--model-control does not apply"),
        (["models", "--name", "a"], "--name does not apply to a repository"),
        (["models", "bad"], "are both repositories"),
        (["models/m/1/model.py", "bad/m/1/model.onnx"], "Two models would be named 'model'"),
        (["models", "bad/m/1/model.onnx", "--name", "m"], "Two models would be named 'm'"),
        (["models/m/1/model.py", "bad/m/1/model.onnx", "--name", "a"], "once for each of the 2"),
        (["models", "--threads", 1], "--threads does not apply to a repository"),
        (["models", "--stream-window", 1], "--stream-window does not apply to a repository"),
        (["models/m/1/model.py", "--no-kv-cache-reuse-prefixes"], "does not apply to a model file"),
        (["models", "--api-key", ""], "api_key"),
        (["models", "--max-held-bytes", 1], "is below max_body_bytes"),
    ],
)
def test_a_mistake_is_one_line(fails, arguments, cause):
    assert cause in fails(*arguments)


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_busy_port_is_named_with_its_flag(fails, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = fails("models", flag, port := taken.getsockname()[1])
    assert said.startswith(f"Port {port} of 127.0.0.1 is in use") and flag in said


def test_both_ports_speak_tls_and_can_ask_for_a_clients_certificate(root, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(roots := str(tmp_path / "ca.pem"))
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    both.write_to_path(pem := str(tmp_path / "both.pem"))
    flags = "--load-model", "double", "--ssl-certfile", pem, "--ssl-ca-certs", roots
    with serving(root, *flags) as server:
        address = next(line.split()[1] for line in server.lines if line.startswith("gRPC"))
        connect = partial(triton_grpc.InferenceServerClient, address, ssl=True)
        trusting = ssl.create_default_context(cafile=roots)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health", verify=trusting)
        with connect(root_certificates=roots) as client, pytest.raises(InferenceServerException):
            client.is_server_live()
        trusting.load_cert_chain(pem)
        assert httpx.get(f"{server.url}/health", verify=trusting).status_code == 200
        with connect(root_certificates=roots, private_key=pem, certificate_chain=pem) as client:
            assert client.is_model_ready("double")


def test_a_port_for_metrics_serves_nothing_else(root):
    with serving(root, "--no-grpc", "--load-model", "double", "--metrics-port", "0") as server:
        url = next(line.split()[1] for line in server.lines if line.startswith("Metrics"))
        assert 'model="double"' in httpx.get(f"{url}/metrics").text
        assert httpx.get(f"{url}/v2/models/double").status_code == 404

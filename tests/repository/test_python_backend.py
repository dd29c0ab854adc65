"""A model.py written for Triton's Python backend."""

import asyncio
import json
import logging
import os
import random
import signal

import numpy as np
import psutil
import pytest

import faulty
import greenroom as gr
from greenroom.triton.stub import triton_python_backend_utils as utils
from greenroom.triton.stub.triton_python_backend_utils import wire
from repository.building import (
    BATCHED,
    DECOUPLED,
    X_TO_Y,
    chain,
    each,
    python,
    streamed,
    write,
    x,
    y_of,
)
from serving.live import direct
from support import until

SLOW_BATCHES = (
    X_TO_Y + "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
)


@pytest.fixture
def serve(engine, load):
    async def serve(source, config=BATCHED, **others):
        files = {"m/1/model.py": source, "m/config.pbtxt": config}
        for name, (other_source, other_config) in others.items():
            files |= {f"{name}/1/model.py": other_source, f"{name}/config.pbtxt": other_config}
        assert not (await load(files)).errors
        return engine["m"]

    return serve


class Gate:
    """The test's side of `gate` in a model's code."""

    def __init__(self, file):
        self.set, self.clear = file.touch, file.unlink


class Seen:
    """The test's side of `seen`, a list to which a model's code appends."""

    def __init__(self, file):
        self.file = file

    def __call__(self):
        lines = self.file.read_text().split("\n")[:-1] if self.file.exists() else []
        return [json.loads(line) for line in lines]


@pytest.fixture
def shared(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SHARED", str(folder := tmp_path_factory.mktemp("shared")))
    yield Seen(folder / "seen"), (gate := Gate(folder / "gate"))
    gate.set()


async def three(model):
    calls = [model.infer(x(value)) for value in (1, 2, 3)]
    return await asyncio.gather(*calls, return_exceptions=True)


async def test_the_life_cycle_and_its_arguments(engine, serve, shared, tmp_path, caplog):
    source = """
    def initialize(self, args):
        seen.append(args | {"dir": pb_utils.get_model_dir()})
        pb_utils.Logger.log_warn("100% ready")
    def execute(self, requests):
        return [answer(x_of(request)) for request in requests]
    def finalize(self):
        seen.append("finalized")
    """
    config = (
        BATCHED
        + 'parameters { key: "k" value { string_value: "v" } } instance_group { kind: KIND_CPU }'
    )
    await serve(python(source), config)
    arguments = dict(shared[0]()[0])
    told = json.loads(arguments.pop("model_config"))
    assert arguments == {
        "model_instance_kind": "CPU",
        "model_instance_name": "m_0_0",
        "model_instance_device_id": "0",
        "model_repository": str(tmp_path / "m"),
        "model_version": "1",
        "model_name": "m",
        "dir": str(tmp_path / "m" / "1"),
    }
    assert (told["backend"], told["parameters"]) == ("python", {"k": {"string_value": "v"}})
    assert (told["output"][0]["data_type"], told["output"][0]["dims"]) == ("TYPE_FP32", [-1])
    assert told["instance_group"][0]["kind"] == "KIND_CPU"
    assert ("greenroom.models", logging.WARNING, "100% ready") in caplog.record_tuples
    await engine.unload("m")
    assert shared[0]()[1:] == ["finalized"]
    assert not list(tmp_path.rglob("__pycache__"))


async def test_each_instance_has_a_process_with_a_main_thread_and_a_loop(engine, serve, shared):
    source = """
    seen.append("imported")
    def initialize(self, args):
        import signal
        signal.signal(signal.SIGUSR1, print)
        seen.append(os.getpid())
    def execute(self, requests):
        return [answer(asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, [[7]])))]
    """
    model = await serve(python(source), BATCHED + "instance_group { kind: KIND_CPU count: 2 }")
    await model.update(instance_group=[gr.InstanceGroup(3)])
    assert await y_of(model, 0) == [7]
    processes = {*shared[0]()} - {"imported", os.getpid()}
    assert len(processes) == shared[0]().count("imported") == 3
    await engine.unload("m")
    assert not any(map(psutil.pid_exists, processes))


async def test_a_crash_fails_only_its_request_and_a_killed_process_is_replaced(serve, shared):
    source = """
    def initialize(self, args):
        seen.append(os.getpid())
    def execute(self, requests):
        return [answer(os._exit(3) if x == 2 else x) for x in map(x_of, requests)]
    """
    model = await serve(python(source), SLOW_BATCHES)
    first, second, third = await three(model)
    assert (first["y"].item(), third["y"].item()) == (1, 3)
    assert type(second) is gr.ModelError and "exited with status 3" in str(second)
    os.kill(shared[0]()[-1], signal.SIGKILL)
    assert await asyncio.gather(*(y_of(model, 4) for _ in range(3))) == [[4]] * 3


async def test_a_crash_fails_the_streams_that_it_owed_and_repeats_nothing(serve):
    source = """
    kept = []
    def execute(self, requests):
        self.kept.append(requests[0].get_response_sender())
        self.kept[-1].send(answer(x_of(requests[0])))
        if x_of(requests[0]):
            os._exit(3)
    """
    model = await serve(python(source), X_TO_Y + "max_batch_size: 1" + DECOUPLED)
    async with model.stream(x(0)) as owed, model.stream(x(1)) as running:
        for value, responses in enumerate([owed, running]):
            assert (await anext(responses))["y"].item() == value
            with pytest.raises(gr.ModelError, match="exited with status 3"):
                await anext(responses)


@pytest.mark.parametrize("stage", ["import", "initialize"])
async def test_a_load_that_is_cancelled_or_fails_leaves_no_process(load, shared, stage):
    hang = "seen.append(os.getpid()); assert gate.wait(20) and False, 'cold'"
    methods = hang if stage == "import" else f"def initialize(self, args): {hang}"
    files, (seen, gate) = {"m/1/model.py": python(f"{methods}\nexecute = print")}, shared
    loading = asyncio.create_task(load(files))
    await until(seen)
    loading.cancel()
    await until(lambda: not psutil.pid_exists(seen()[0]))
    gate.set()
    assert "AssertionError: cold" in str((await load(files)).errors["m"])
    await until(lambda: not psutil.pid_exists(seen()[1]))


async def test_a_batch_is_a_list_of_requests_and_an_error_fails_only_its_own(serve):
    source = """
    def execute(self, requests):
        bad = pb_utils.TritonError("not two", pb_utils.TritonError.INVALID_ARG)
        return [
            answer([[len(requests)]]),
            pb_utils.InferenceResponse(error=bad),
            pb_utils.InferenceResponse([], pb_utils.TritonError("broke")),
        ]
    """
    first, second, third = await three(await serve(python(source), SLOW_BATCHES))
    assert first["y"].item() == 3
    assert [(type(e), str(e)) for e in (second, third)] == [
        (gr.InvalidRequest, "not two"),
        (gr.ModelError, "broke"),
    ]


async def test_an_exception_fails_only_the_request_that_caused_it(serve):
    first, second, third = await three(
        await serve(each("[[6 // int(x.item() - 2)]]"), SLOW_BATCHES)
    )
    assert (first["y"].item(), type(second.__cause__), third["y"].item()) == (
        -6,
        ZeroDivisionError,
        6,
    )


async def test_an_output_keeps_the_shape_it_was_given_even_through_an_ensemble(engine, serve, load):
    await serve(each("[1, 2, 3]"))
    await load({"e/config.pbtxt": chain("m")}, models=["e"])
    assert [(await engine[name].infer(x(0)))["y"].shape for name in "me"] == [(3,), (3,)]


async def test_a_tensor_left_out_fails_the_next_step_but_only_skips_it_in_a_stream(
    engine, serve, load
):
    source = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        if x_of(requests[0]):
            sender.send(answer([[1]]))
        sender.send(pb_utils.InferenceResponse([]), FINAL)
    """
    await serve(
        python(source), many=(python(source), BATCHED + DECOUPLED), add=(each("x + 1"), BATCHED)
    )
    await load(
        {"e/config.pbtxt": chain("m", "add"), "f/config.pbtxt": chain("many", "add")},
        models=["e", "f"],
    )
    assert await streamed(engine["f"], 1) == [2]
    with pytest.raises(gr.ModelError, match="did not return the tensor 't1'"):
        await engine["e"].infer(x(0))


async def test_the_model_shares_no_memory_with_its_callers(serve):
    source = """
    kept = np.zeros((1, 1), np.float32)
    def execute(self, requests):
        self.kept += x_of(requests[0])
        x_of(requests[0])[:] = -1
        return [answer(self.kept)]
    """
    model, inputs = await serve(python(source)), x(5)
    responses = [await model.infer(inputs), await model.infer(inputs)]
    assert (inputs["x"].item(), [response["y"].item() for response in responses]) == (5, [5, 10])


async def test_strings_dlpack_reshape_and_requested_outputs(serve):
    source = """
    def execute(self, requests):
        import torch
        (request,) = requests
        number = pb_utils.get_input_tensor_by_name(request, "n")
        assert number.shape() == [1] and pb_utils.get_input_tensor_by_name(request, "z") is None
        doubled = torch.utils.dlpack.from_dlpack(number.to_dlpack()) * 2
        words = [[x_of(request, "s")[0, 0].decode().upper(), 7, request.request_id()]]
        return [pb_utils.InferenceResponse([
            pb_utils.Tensor("words", np.array(words, object)),
            pb_utils.Tensor.from_dlpack("twice", torch.utils.dlpack.to_dlpack(doubled)),
            pb_utils.Tensor("asked", np.array([request.requested_output_names()])),
            pb_utils.Tensor("unlisted", np.zeros(1)),
        ])]
    """
    config = """max_batch_size: 2
    input { name: "s" data_type: TYPE_STRING dims: 1 }
    input { name: "n" data_type: TYPE_INT64 dims: 1 reshape { } }
    output { name: "words" data_type: TYPE_STRING dims: -1 }
    output { name: "asked" data_type: TYPE_STRING dims: -1 }
    output { name: "twice" data_type: TYPE_INT64 dims: 1 reshape { } }
    """
    model, inputs = (
        await serve(python(source), config),
        {"s": np.array([["é"]]), "n": np.array([[4]])},
    )
    assert {k: v.tolist() for k, v in (await model.infer(inputs, request_id="r")).items()} == {
        "words": [["É".encode(), b"7", b"r"]],
        "asked": [[b"words", b"asked", b"twice"]],
        "twice": [[8]],
    }
    assert (await model.infer(inputs, outputs=["asked"]))["asked"].tolist() == [[b"asked"]]


def test_the_type_and_string_helpers():
    strings = np.array([b"a\0", b""], object)
    assert (packed := utils.serialize_byte_tensor(strings)) == b"\2\0\0\0a\0\0\0\0\0"
    assert utils.deserialize_bytes_tensor(packed).tolist() == strings.tolist()
    assert utils.triton_string_to_numpy("TYPE_STRING") is np.object_
    assert (utils.numpy_to_triton_type(np.float32), utils.triton_to_numpy_type(9)) == (11, np.int64)
    assert utils.Tensor("t", np.ones(1, np.uint8)).triton_dtype() == 2
    assert utils.Tensor.from_dlpack(
        "t", utils.Tensor("t", np.frombuffer(b"\7", np.uint8)).to_dlpack()
    ).as_numpy().tolist() == [7]
    assert utils.get_output_config_by_name({"output": [{"name": "y"}]}, "y") == {"name": "y"}


async def test_a_misuse_says_what_is_wrong(serve):
    misuses = [
        ("[]", "returned a list of 0. Return a list with an InferenceResponse"),
        ("[{}]", "returned a dict for a request"),
        ("None", "let go of a request without answering it"),
        ("[pb_utils.Tensor('y', [1])]", "needs a NumPy array, not a list"),
        ("[pb_utils.Other]", "greenroom's triton_python_backend_utils has no 'Other'"),
        ("[pb_utils.InferenceResponse(parameters={'a': 1.5})]", "type bool/int/str"),
        ("requests[0].get_response_sender().send(flags=FINAL)", "before sending a response"),
        ("requests[0].set_release_flags(2)", "needs sequence_batching"),
    ]
    chosen = f"{[returned for returned, _ in misuses]}[int(x_of(requests[0]).item())]"
    model = await serve(python(f"def execute(self, requests):\n    return eval({chosen})"))
    for number, (_, cause) in enumerate(misuses):
        with pytest.raises(gr.ModelError, match=cause):
            await model.infer(x(number))


async def test_auto_complete_config_stands_in_for_the_file_but_cannot_contradict_it(engine, load):
    source = python("""
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        config.set_max_batch_size(3)
        config.set_dynamic_batching()
        assert config.as_dict()["input"][0]["dims"] == [2]
        return config
    def execute(self, requests):
        return [answer([[len(requests)]])] * len(requests)
    """)
    repository = await load(
        {"m/1/model.py": source, "n/1/model.py": source, "n/config.pbtxt": X_TO_Y}
    )
    assert list(engine["m"].config.inputs) == [gr.Input("x", "FP32", [2])]
    assert await asyncio.gather(*(y_of(engine["m"], 1, 2) for _ in range(4))) == [[3]] * 3 + [[1]]
    assert "input 'x' has the dims [-1] in the config, but [2] in the model" in str(
        repository.errors["n"]
    )


async def test_models_keep_their_own_modules_and_a_reload_sees_an_edit(engine, load, tmp_path):
    source = "import helper\nfrom kit.deep import ONE\n" + each("x * helper.FACTOR * ONE")
    files = {}
    for name, factor in ("a", 2), ("b", 3):
        files |= {
            f"{name}/1/model.py": source,
            f"{name}/1/helper.py": "from numbers_ import N as FACTOR",
            f"{name}/1/kit/deep.py": "from . import leaf\nONE = leaf.ONE",
            f"{name}/1/kit/leaf.py": "ONE = 1",
            f"{name}/1/numpy.py": "raise SystemExit",
            f"{name}/1/triton_python_backend_utils.py": "raise SystemExit",
            f"{name}/numbers_.py": f"N = {factor}",
        }
    repository = await load(files)
    assert [await y_of(engine[name], 1) for name in "ab"] == [[2], [3]]
    write(tmp_path, {"a/numbers_.py": "N = 5"})
    await repository.load("a")
    assert [await y_of(engine[name], 1) for name in "ab"] == [[5], [3]]


async def test_a_decoupled_model_streams_while_execute_is_still_running(serve, shared):
    source = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(answer([[1]]))
        assert gate.wait(20)
        sender.send(answer([[2]]), flags=FINAL)
    """
    model = await serve(python(source), X_TO_Y + "max_batch_size: 1" + DECOUPLED)
    async with model.stream(x(0)) as responses:
        assert (await anext(responses))["y"].item() == 1
        shared[1].set()
        assert [response["y"].item() async for response in responses] == [2]


FROM_A_THREAD = """
def execute(self, requests):
    for request in requests:
        threading.Thread(target=self.count, args=[request], daemon=True).start()
def count(self, request):
    seen.append("began")
    sender = request.get_response_sender()
    assert gate.wait(20)
    for number in range(int(x_of(request).item())):
        if sender.is_cancelled():
            seen.append("cancelled")
            break
        sender.send(answer([[number]]))
    sender.send(flags=FINAL)
"""


async def test_senders_outlive_execute_and_the_engine_drains_them(engine, serve, shared):
    seen, gate = shared
    model = await serve(python(FROM_A_THREAD), X_TO_Y + "max_batch_size: 1" + DECOUPLED)
    calls = asyncio.gather(*(streamed(model, count) for count in (0, 2, 3000)))
    await until(lambda: seen() == ["began"] * 3)
    stats = engine.stats().models["m"]
    assert (stats.running, stats.pending) == (3, 0)
    closing = asyncio.create_task(engine.aclose())
    await asyncio.sleep(0)
    gate.set()
    assert await calls == [[], [0, 1], list(range(3000))]
    await closing


async def test_a_sender_sees_that_its_caller_has_left(engine, serve, shared):
    seen, gate = shared
    model = await serve(python(FROM_A_THREAD), BATCHED + DECOUPLED)
    async with model.stream(x(5)):
        await until(lambda: seen())
    gate.set()
    await until(lambda: seen() == ["began", "cancelled"])
    stats = engine.stats().models["m"]
    assert (stats.cancelled, stats.running) == (1, 0)


async def test_a_decoupled_batch_that_raises_is_not_run_again(serve, shared):
    source = """
    def execute(self, requests):
        seen.append(len(requests))
        requests[0].get_response_sender().send(answer([[1]]), FINAL)
        requests[1].get_response_sender().send(answer([[2]]))
        raise KeyError("late")
    """
    model = await serve(python(source), SLOW_BATCHES + DECOUPLED)
    first, *others = await asyncio.gather(
        *(streamed(model, 0) for _ in range(3)), return_exceptions=True
    )
    assert first == [1] and all("raised KeyError for a batch" in str(error) for error in others)
    assert shared[0]() == [3]


async def test_an_async_decoupled_execute_overlaps_with_the_next(engine, serve):
    source = """
    both = asyncio.Barrier(2)
    async def execute(self, requests):
        await self.both.wait()
        requests[0].get_response_sender().send(answer(x_of(requests[0])), FINAL)
    """
    model = await serve(python(source), X_TO_Y + "max_batch_size: 1" + DECOUPLED)
    assert await asyncio.gather(streamed(model, 1), streamed(model, 2)) == [[1], [2]]


async def test_a_model_that_is_not_decoupled_may_answer_later_through_a_sender(engine, serve):
    source = """
    def execute(self, requests):
        send = requests[0].get_response_sender().send
        threading.Timer(0.01, send, [answer(x_of(requests[0]) + 1), FINAL]).start()
    """
    model = await serve(
        python(source), X_TO_Y + "max_batch_size: 1 response_cache { enable: true }"
    )
    assert await asyncio.gather(y_of(model, 1), y_of(model, 1), y_of(model, 2)) == [[2], [2], [3]]
    assert engine.stats().models["m"].batches == 2


CALL = """
def call(self, name, request):
    return pb_utils.InferenceRequest(
        "same", model_name=name, requested_output_names=["y"], inputs=request.inputs()
    )
def relay(self, response):
    return pb_utils.InferenceResponse(response.output_tensors(), response.error())
"""


async def test_calls_to_other_models_are_batched_there_and_finish_while_draining(
    engine, serve, shared
):
    source = """
async def execute(self, requests):
    seen.append("began")
    assert gate.wait(20)
    calls = [self.call("sizes", requests[0]).async_exec() for _ in range(3)]
    return [self.relay((await asyncio.gather(*calls))[0])]
"""
    model = await serve(python(CALL + source), sizes=(each("[[len(requests)]]"), SLOW_BATCHES))
    shared[1].set()
    assert await y_of(model, 1) == [3]
    shared[1].clear()
    call = asyncio.create_task(y_of(model, 1))
    await until(lambda: len(shared[0]()) == 2)
    closing = asyncio.create_task(engine.aclose())
    await asyncio.sleep(0)
    shared[1].set()
    assert (await call)[0] in (1, 2, 3)  # A draining model does not wait to fill its batch.
    await closing


@pytest.mark.parametrize(
    ("define", "call", "kind", "cause"),
    [
        ("def", "self.call('absent', request).exec()", gr.Unavailable, "No model named"),
        ("def", "self.call('many', request).exec()", gr.InvalidRequest, "with decoupled=True"),
        ("def", "self.call('m', request).exec()", gr.InvalidRequest, "called itself"),
        ("async def", "await self.call('m', request).async_exec()", gr.InvalidRequest, "itself"),
    ],
)
async def test_a_failed_call_is_a_response_with_an_error(serve, define, call, kind, cause):
    source = f"""
{define} execute(self, requests):
    (request,) = requests
    return [self.relay({call})]
"""
    model = await serve(python(CALL + source), many=(each("x"), BATCHED + DECOUPLED))
    with pytest.raises(kind, match=cause):
        await model.infer(x(1))


async def test_a_request_id_reaches_an_ensembles_steps_and_a_called_model(
    engine, serve, load, shared
):
    source = """
def execute(self, requests):
    seen.append(requests[0].request_id())
    return [self.relay(self.call("inner", requests[0]).exec())]
"""
    inner = each("seen.append(request.request_id()) or x")
    await serve(python(CALL + source), inner=(inner, BATCHED))
    await load({"e/config.pbtxt": chain("m"), "f/config.pbtxt": chain("e")}, models=["f"])
    await engine["f"].infer(x(1), request_id="outer")
    assert shared[0]() == ["outer", "same"]


async def test_a_model_reads_a_decoupled_one_and_an_ensemble_relays_it(engine, serve, load, shared):
    source = """
def execute(self, requests):
    responses = self.call("count", requests[0]).exec(decoupled=True)
    *counts, last = [response.output_tensors() for response in responses]
    assert not last  # Its final flag came alone.
    return [answer([[sum(y.as_numpy().item() for (y,) in counts)]])]
"""
    shared[1].set()
    await serve(python(CALL + source), count=(python(FROM_A_THREAD), BATCHED + DECOUPLED))
    assert await y_of(engine["m"], 5) == [10]
    await load({"e/config.pbtxt": chain("count", "m")}, models=["e"])
    assert await streamed(engine["e"], 5) == [0, 0, 1, 3, 6]


async def test_a_model_loads_and_unloads_another(engine, load, shared):
    source = """
    def initialize(self, args):
        seen.append(pb_utils.is_model_ready("other"))
        pb_utils.load_model("other")
        seen.append(pb_utils.is_model_ready("other", "1"))
    def execute(self, requests):
        pb_utils.unload_model("other")
        return [answer([[0]])]
    """
    await load({"m/1/model.py": python(source), "other/1/model.py": each("x")}, models=["m"])
    assert (shared[0](), "other" in engine) == ([False, True], True)
    await y_of(engine["m"], 0)
    assert "other" not in engine


async def test_a_model_that_unloads_itself_still_answers(engine, serve):
    assert await y_of(await serve(each("pb_utils.unload_model('m') or x")), 1) == [1]
    await until(lambda: "m" not in engine)


async def test_an_ensemble_asks_to_be_reloaded_once_a_step_is_decoupled(engine, serve, load):
    await serve(each("x"))
    await load({"e/config.pbtxt": chain("m")}, models=["e"])
    await load({"m/config.pbtxt": BATCHED + DECOUPLED}, models=["m"])
    with pytest.raises(gr.Unavailable, match=r"In step 'm' .* Load the ensemble again"):
        await engine["e"].infer(x(1))


async def test_a_sequence_brings_its_controls_flags_id_and_state(serve):
    source = """
    def execute(self, requests):
        responses = []
        for request in requests:
            total = x_of(request, "before") + x_of(request)
            controls = [x_of(request, name).item() for name in ("START", "READY")]
            y = np.float32([[total.item(), *controls, request.flags(), request.correlation_id()]])
            tensors = [pb_utils.Tensor("y", y), pb_utils.Tensor("after", total)]
            responses.append(pb_utils.InferenceResponse(tensors))
        return responses
    """
    config = """max_batch_size: 2 sequence_batching { max_sequence_idle_microseconds: 60000000
    control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0,1] } }
    control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0,1] } }
    state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
            initial_state { name: "zero" data_type: TYPE_FP32 dims: 1 zero_data: true } } }
    """
    model = await serve(python(source), X_TO_Y + config)
    assert await y_of(model, 1, sequence_id=7, start=True) == [1, 1, 1, 1, 7]
    assert await y_of(model, 5, sequence_id=8, start=True) == [5, 1, 1, 1, 8]  # Behind a filler.
    assert await y_of(model, 2, sequence_id=7, end=True) == [3, 0, 1, 2, 7]
    assert await y_of(model, 5, sequence_id=8, end=True) == [10, 0, 1, 2, 8]


async def test_an_iterative_model_reschedules_its_request(serve):
    source = """
    left = {}
    def execute(self, requests):
        for request in requests:
            key = request.correlation_id()
            left = self.left[key] = self.left.get(key, x_of(request).item()) - 1
            request.get_response_sender().send(answer([[left]]), 0 if left else FINAL)
            if left:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    config = "max_batch_size: 2 sequence_batching { iterative_sequence: true oldest { } }"
    model = await serve(python(source), X_TO_Y + DECOUPLED + config)
    assert await asyncio.gather(streamed(model, 3), streamed(model, 2)) == [[2, 1, 0], [1, 0]]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_warm_up_runs_a_decoupled_model_and_its_failure_fails_the_load(load, shared, fails):
    source = f"""
    def execute(self, requests):
        seen.append((x_of(requests[0]).shape, requests[0].is_cancelled()))
        assert not {fails}, "cold"
        requests[0].get_response_sender().send(answer([[0]]), FINAL)
    """
    warm = """model_warmup { batch_size: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }"""
    files = {"m/1/model.py": python(source), "m/config.pbtxt": BATCHED + DECOUPLED + warm}
    errors = (await load(files)).errors
    assert shared[0]() == [[[2, 3], False]]
    assert "The warm-up failed" in str(errors["m"]) if fails else not errors


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_whatever_execute_raises_fails_only_its_request(engine, load, kind, decoupled):
    methods = f"""
    {kind} execute(self, requests):
        import faulty
        (request,) = requests
        faulty.raise_kind(x_of(request).item())
        if not {decoupled}:
            return [answer(x_of(request))]
        request.get_response_sender().send(answer(x_of(request)), FINAL)
    """
    config = BATCHED + DECOUPLED * decoupled
    await load({"m/config.pbtxt": config, "m/1/model.py": python(methods)})
    await faulty.assert_each_fails_alone(engine["m"], streams=decoupled)


async def test_a_task_that_exits_leaves_the_models_loop_running(engine, load):
    methods = """
    async def execute(self, requests):
        asyncio.get_running_loop().call_soon(__import__("sys").exit)
        await asyncio.sleep(0)
        return [answer(x_of(request)) for request in requests]
    """
    await load({"m/config.pbtxt": BATCHED, "m/1/model.py": python(methods)})
    assert [await y_of(engine["m"], value) for value in (1, 2)] == [[1], [2]]


async def test_a_models_folder_is_importable_by_pickle_and_importlib(engine, load):
    source = """
    def initialize(self, args):
        import importlib, pickle
        from . import scaling as relative
        self.factor = pickle.loads(b"cscaling\\nFACTOR\\n.") * relative.FACTOR
        self.factor *= importlib.import_module("above").FACTOR
    def execute(self, requests):
        return [answer(x_of(request) * self.factor) for request in requests]
    """
    await load(
        {"m/1/model.py": python(source), "m/1/scaling.py": "FACTOR = 2", "m/above.py": "FACTOR = 3"}
    )
    assert await y_of(engine["m"], 1) == [12]


async def test_calls_start_at_once_take_a_name_as_bytes_and_work_in_a_fork(serve):
    source = """
async def execute(self, requests):
    import multiprocessing
    calls = [self.call(b"sizes", requests[0]).async_exec() for _ in range(2)]
    forks = multiprocessing.get_context("fork")
    third = forks.Process(target=self.call("sizes", requests[0]).exec)
    third.start()
    third.join()  # The batch that it waits for is full only if both calls have begun.
    assert third.exitcode == 0
    return [self.relay(await calls[0])]
"""
    model = await serve(python(CALL + source), sizes=(each("[[len(requests)]]"), SLOW_BATCHES))
    assert await asyncio.wait_for(y_of(model, 1), 30) == [3]


async def test_a_model_cancels_the_stream_that_it_reads(engine, serve, shared):
    source = """
def execute(self, requests):
    responses = self.call("count", requests[0]).exec(decoupled=True)
    first = next(responses)
    responses.cancel()
    (last,) = responses
    assert last.error().code() == pb_utils.TritonError.CANCELLED
    return [self.relay(first)]
"""
    shared[1].set()
    model = await serve(python(CALL + source), count=(python(FROM_A_THREAD), BATCHED + DECOUPLED))
    assert await y_of(model, 10**7) == [0]
    await until(lambda: "cancelled" in shared[0]())


async def test_a_sender_waits_for_a_reader_that_is_far_behind(engine, serve, shared):
    source = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in range(40):
            seen.append(number)
            sender.send(answer(np.full((1, 2**20), number)), FINAL * (number == 39))
    """
    model = await serve(python(source), BATCHED + DECOUPLED)
    async with model.stream(x(0)) as responses:
        await until(lambda: len(shared[0]()) > 3)
        await asyncio.sleep(0.2)
        assert len(shared[0]()) * 2**22 <= model.config.max_stream_bytes
        read = [(each["y"][0, -1], each.is_last) async for each in responses]
    assert read == [(number, number == 39) for number in range(40)]


async def test_a_response_may_come_before_its_final_flag_but_not_with_a_rescheduling(serve):
    source = """
    def execute(self, requests):
        (request,) = requests
        if x_of(request):
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            return [answer([[1]])]
        request.get_response_sender().send(answer([[2]]))
        request.get_response_sender().send(flags=FINAL)
    """
    config = "max_batch_size: 1 sequence_batching { iterative_sequence: true }"
    model = await serve(python(source), X_TO_Y + config)
    assert await y_of(model, 0) == [2]
    with pytest.raises(gr.ModelError, match="Expected a None object"):
        await y_of(model, 1)


async def test_a_responses_parameters_reach_its_caller_even_from_the_cache(engine, serve):
    source = """
    def execute(self, requests):
        return [pb_utils.InferenceResponse(parameters={"a": True, "b": -1, "c": "é"})]
    """
    model = await serve(python(source), BATCHED + "response_cache { enable: true }")
    for _ in range(2):
        assert (await model.infer(x(1))).parameters == {"a": True, "b": -1, "c": "é"}
    assert engine.stats().models["m"].batches == 1


async def test_every_request_gets_the_batch_inputs(serve):
    config = SLOW_BATCHES.replace("dims: -1", "dims: -1 allow_ragged_batch: true", 1)
    config += """batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends"
    data_type: TYPE_FP32 source_input: "x" }"""
    model = await serve(each("x_of(request, 'ends')"), config)
    ends = await asyncio.gather(*(y_of(model, *range(size)) for size in (2, 1, 4)))
    assert ends == [[2, 3, 7]] * 3


async def test_instances_share_their_metrics_which_go_with_the_model(engine, serve):
    source = """
    def initialize(self, args):
        Family = pb_utils.MetricFamily
        self.starts = Family("starts", "Starts", Family.COUNTER)
        self.sizes = Family("sizes", "Sizes", Family.HISTOGRAM)
        self.started = self.starts.Metric(labels={"by": 'a"b'})
        self.started.increment(1)
        self.sizes.Metric(buckets=[1, 5]).observe(3)
    def execute(self, requests):
        if x_of(requests[0]):
            pb_utils.MetricFamily("starts", "", pb_utils.MetricFamily.GAUGE)
        return [answer([[self.started.value()]])]
    """
    model = await serve(python(source), BATCHED + "instance_group { kind: KIND_CPU count: 2 }")
    assert await y_of(model, 0) == [2]
    with pytest.raises(gr.ModelError, match="already a counter"):
        await y_of(model, 1)
    async with direct(engine) as client:
        lines = set((await client.get("/metrics")).text.splitlines())
        assert {"# TYPE starts counter", 'starts{by="a\\"b"} 2.0', "sizes_sum 6.0"} <= lines
        assert {'sizes_bucket{le="1"} 0.0', 'sizes_bucket{le="5"} 2.0'} <= lines
        await engine.unload("m")
        assert "starts{" not in (await client.get("/metrics")).text


async def test_is_ready_has_a_say(engine, serve, shared):
    await serve(each("x") + "\n    def is_ready(self): return gate.wait(0)")
    async with direct(engine) as client:
        assert "is_ready returned False" in (await client.get("/v2/models/m/ready")).text
        shared[1].set()
        assert (await client.get("/v2/models/m/ready")).status_code == 200


async def test_a_model_loads_another_with_a_config_and_files(engine, serve):
    config = json.dumps({"backend": "python", "max_batch_size": 5})
    call = (
        f"pb_utils.load_model('new', {config!r}, {{'file:1/model.py': {each('x * 3').encode()}}})"
    )
    await y_of(await serve(each(f"{call} or x")), 0)
    assert (await y_of(engine["new"], 2), engine["new"].config.max_batch_size) == ([6], 5)


async def test_auto_complete_config_fills_in_a_tensor_that_the_file_only_names(engine, load):
    source = python("""
    @staticmethod
    def auto_complete_config(config):
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [4]})
        return config
    execute = print
    """)
    await load({"m/1/model.py": source, "m/config.pbtxt": 'output { name: "y" }'})
    assert list(engine["m"].config.outputs) == [gr.Output("y", "FP32", [4])]


def test_messages_cross_whole_however_their_bytes_are_cut():
    rng, sizes = random.Random(0), [0, 3, 2**16 - 1, 2**16, 1, 2**18, 5]
    arrays = [np.arange(size).astype(np.uint8) for size in sizes]
    data = b"".join(b"".join(wire.frame(wire.pack_tensor("x", array))) for array in arrays)
    for most in 1_000, 2**16, 2**20:
        reader, offset = wire.FrameReader((heard := []).append), 0
        while offset < len(data):
            room = reader.get_buffer()
            piece = data[offset : offset + min(rng.choice([1, 12, most]), len(room))]
            room[: len(piece)], offset = piece, offset + len(piece)
            reader.buffer_updated(len(piece))
        assert [wire.unpack_array(*m[1:]).tobytes() for m in heard] == [*map(bytes, arrays)]

"""Instances in real child processes."""

import asyncio
import enum
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest

import greenroom as gr
from cluster.contract import TOTAL, Contract, kill, placed, results, send, stateful
from cluster.worker_models import (
    HANG,
    RAISE,
    SEGFAULT,
    WAIT,
    Adder,
    Doubler,
    eventually,
    pid_of,
    running,
)
from greenroom.workers.process import MAX_SEGMENTS, SHARED_BYTES, SocketChannel
from support import rows, serving

PROCESS = gr.WorkerProcess()


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


class TestProcess(Contract):
    @pytest.fixture
    def placement(self):
        return PROCESS


async def test_a_request_that_crashes_its_worker_fails_alone(notes):
    async with serving(Doubler(notes), placed(PROCESS, max_batch_size=2)) as (_, model):
        one, crashed, three, four = await results(send(model, 1, SEGFAULT, 3, 4))
    assert (one, three, four) == (2, 6, 8)
    assert isinstance(crashed, gr.ModelError) and "was killed by SIGSEGV" in str(crashed)


async def test_a_step_that_crashes_its_worker_fails_and_its_sequence_goes_on(notes):
    async with serving(Adder(notes, "implicit"), stateful(PROCESS, 1, [TOTAL])) as (_, model):
        async with model.sequence() as sequence:
            first, crashed, last = await results(send(sequence, 5, SEGFAULT, 2))
    assert (first, last) == (5, 7) and "SIGSEGV" in str(crashed)


async def test_a_model_with_side_effects_runs_nothing_twice(notes):
    config = placed(PROCESS, max_batch_size=1, isolate_failures=False)
    async with serving(Doubler(notes), config) as (_, model):
        calls = send(model, WAIT, 1)
        await kill(*await notes.lines("waiting"))
        lost, other = await results(calls)
    assert "SIGKILL" in str(lost) and other == 2 and len(notes.read("waiting")) == 1


async def test_an_idle_worker_is_replaced_until_one_loads(notes):
    class Moody(Doubler):
        def load(self, instance):
            if self.notes.read("broken") and not self.notes.read("mended"):
                raise OSError("no weights")
            super().load(instance)

    async with serving(Moody(notes), placed(PROCESS)) as (engine, model):
        notes.write("broken")
        await kill(*notes.read("loaded"))
        with pytest.raises(gr.Unavailable, match=r"could not start.*no weights"):
            await model.infer(rows(1))
        notes.write("mended")
        await eventually(lambda: engine.stats().models["m"].instances[0].state == "idle")
        assert pid_of(await model.infer(rows(1))) == int(notes.read("loaded")[1])


async def test_the_state_dict_is_rolled_back_saved_and_outlives_a_worker(notes):
    async with serving(Adder(notes, "dict"), stateful(PROCESS)) as (_, model):
        async with model.sequence("s") as sequence:
            one, raised, three = await results(send(sequence, 1, RAISE, 2))
            assert (one, type(raised), three) == (1, gr.ModelError, 3)
            saved = await sequence.snapshot()
            await kill(*notes.read("loaded"))
            assert await results(send(sequence, 4)) == [7]
        await notes.lines("released")
        async with model.sequence("s", resume=saved) as sequence:
            assert await results(send(sequence, 10)) == [13]
            assert (await sequence.end())["y"].shape == (0, 1)


async def test_state_that_cannot_be_pickled_stays_in_the_worker_until_its_sequence_ends(notes):
    def count(sequence_id):
        try:
            yield from range(100)
        finally:
            notes.write("freed", sequence_id)

    def counter(batch):
        (request,) = batch.requests
        step = next(request.state.setdefault("steps", count(request.sequence_id)))
        return {"y": np.array([[step]]), "pid": np.array([[os.getpid()]])}

    async with serving(counter, stateful(PROCESS, max_batch_size=1)) as (_, model):
        async with model.sequence("a") as a:
            assert await results(send(a, 0, 0, 0)) == [0, 1, 2]
            with pytest.raises(gr.InvalidRequest, match="UnpicklableValue"):
                await a.snapshot()
            assert not notes.read("freed")
        assert await notes.lines("freed") == ["a"]
        async with model.sequence("b") as b:
            await kill(pid_of(await b.infer(rows(0))))
            assert "lost its state" in str((await results(send(b, 0, 0)))[1])


async def test_an_iterative_model_reschedules_and_finishes_requests():
    def countdown(batch):
        for request in batch.requests:
            request.state["left"] = request.state.get("left", int(batch["x"][request.rows].item()))
            request.state["left"] -= 1
            if request.state["left"]:
                request.reschedule()
        return {"y": np.array([[request.state["left"]] for request in batch.requests])}

    async def uneven(batch):
        for step in range(1, int(batch["x"].max()) + 1):
            for request in batch.requests:
                if batch["x"][request.rows] == step:
                    request.finish()
            yield [{"y": batch["x"][request.rows] - step} for request in batch.requests]

    async def read(model, value):
        async with model.stream(rows(value)) as responses:
            return [response["y"].item() async for response in responses]

    iterative = placed(PROCESS, sequence_batching=gr.SequenceBatching(iterative_sequence=True))
    async with gr.Engine() as engine:
        for model in await asyncio.gather(
            engine.load("countdown", countdown, iterative),
            engine.load("uneven", uneven, placed(PROCESS)),
        ):
            assert await asyncio.gather(read(model, 2), read(model, 4)) == [[1, 0], [3, 2, 1, 0]]


async def test_a_model_moves_between_threads_and_workers_and_reloads_under_load(notes):
    async def call():
        while not done:
            seen.append(pid_of(await model.infer(rows(1))))

    async with serving(Doubler(notes), gr.ModelConfig(max_batch_size=4)) as (engine, model):
        seen, done = [], False
        callers = [asyncio.create_task(call()) for _ in range(12)]
        await model.update(instance_group=[gr.InstanceGroup(placement=PROCESS)])
        await engine.load("m", Doubler(notes), placed(PROCESS))
        here, first, second = map(int, notes.read("loaded"))
        await eventually(lambda: second in seen[-12:] and not running(first))
        done = True
        await asyncio.gather(*callers)
    assert here == os.getpid() and list(dict.fromkeys(seen)) == [here, first, second]


async def test_stopping_kills_a_worker_that_hangs_in_a_batch_or_in_load(notes):
    class Stuck(Doubler):
        def load(self, instance):
            self.execute({"x": np.array([HANG])})

    async with serving(Doubler(notes), placed(PROCESS)) as (engine, model):
        loading = asyncio.create_task(engine.load("stuck", Stuck(notes), placed(PROCESS)))
        calls = send(model, HANG)
        pids = await notes.lines("hanging", 2)
        await engine.aclose(grace=0)
    assert not any(map(running, pids))
    assert [type(error) for error in await results([loading, *calls])] == [gr.Unavailable] * 2


async def test_what_cannot_load_in_a_worker_says_why():
    class Exits(gr.Model):
        execute = dict

        def load(self, instance):
            os._exit(3)

    class Stranger:
        __call__ = dict

        def __reduce__(self):
            return __import__, ("only_in_the_parent",)

    with socket.socket() as connection:
        async with gr.Engine() as engine:
            models = lambda _: connection, Exits(), Stranger()
            loads = [engine.load(str(n), m, placed(PROCESS)) for n, m in enumerate(models)]
            errors = await results(loads)
    assert [type(error) for error in errors[::2]] == [gr.ConfigError] * 2
    assert "cannot pickle 'socket' object" in str(errors[0])
    assert isinstance(errors[1], gr.ModelError) and "exited with status 3" in str(errors[1])
    assert "No module named 'only_in_the_parent'" in str(errors[2])


async def test_a_wrong_return_is_told_as_on_a_thread():
    async def coroutine():
        pass

    def wrong(batch):
        returns = [
            lambda: None,
            lambda: {"y": [1.0]},
            lambda: {"y": np.zeros((3, 1))},
            coroutine,
            lambda: [ValueError("just this one")],
            lambda: sys.exit(4),
        ]
        return returns[int(batch["x"].item())]()

    said = []
    for placement in None, PROCESS:
        async with serving(wrong, placed(placement, max_batch_size=1)) as (_, model):
            errors = await results(send(model, *range(6)))
        said.append([(type(e), str(e).replace("The model r", "Model 'm' r")) for e in errors])
    assert said[0] == said[1] and {kind for kind, _ in said[0]} == {gr.ModelError}


async def test_what_cannot_cross_does_not_cost_the_worker():
    name = enum.StrEnum("OnlyHere", ["y"]).y

    def model(batch):
        text = threading.Lock() if batch["x"].item() else batch.requests[0].id
        return {"y": np.array([[text]], object), "pid": np.full((1, 4), os.getpid())[:, ::2]}

    async with serving(model, placed(PROCESS)) as (_, model):
        first = await model.infer(rows(0), request_id=name, outputs=[name, "pid"])
        assert first["y"].tolist() == [[b"y"]]
        with pytest.raises(gr.ModelError, match="result cannot be pickled"):
            await model.infer(rows(1))
        assert pid_of(await model.infer(rows(0))) == pid_of(first)


async def test_a_request_may_end_while_its_workers_replacement_starts(notes):
    pickling, go_on = threading.Event(), threading.Event()

    class SlowToSend(Doubler):
        def __reduce__(self):
            if len(notes.read("loaded")) == 2:  # The batch has lost both, and waits to be halved.
                pickling.set()
                go_on.wait(30)
            return Doubler, (notes,)

    async with serving(SlowToSend(notes), placed(PROCESS)) as (_, model):
        crashing, other = send(model, SEGFAULT, 1)
        await eventually(pickling.is_set)
        crashing.cancel()
        await asyncio.wait([crashing])
        await asyncio.sleep(0)
        go_on.set()
        assert await results([other]) == [2]


async def test_large_batches_are_the_models_to_keep_and_responses_the_callers():
    kept = []

    def hoard(batch):
        batch["x"] += 1
        kept.append(batch["x"])
        return {"y": batch["x"], "firsts": np.array([[x[0, 0] for x in kept]]), "s": batch["s"]}

    count, text = 2 * MAX_SEGMENTS, np.array([[b"\xff"]], object)
    inputs = [np.full((1, SHARED_BYTES * (1 + n % 3)), n, np.int16) for n in range(count)]
    async with serving(hoard, placed(PROCESS, max_batch_size=1)) as (_, model):
        responses = await asyncio.gather(*(model.infer({"x": x, "s": text}) for x in inputs))
    assert responses[-1]["firsts"].tolist() == [list(range(1, count + 1))]
    for n, (x, response) in enumerate(zip(inputs, responses)):
        assert (x == n).all() and np.array_equal(response["y"], x + 1) and response["s"] == text


def test_large_arrays_cross_in_one_segment_that_is_used_again():
    near, far = socket.socketpair()
    near.setblocking(False)  # The socket could not take the arrays themselves.
    ours, theirs, addresses = SocketChannel(near), SocketChannel(far), set()
    for value in range(3 * MAX_SEGMENTS):
        ours.send([np.full(2**20 + 1, value, np.uint8), np.full(2**20, -value)])
        odd, wide = theirs.receive()
        assert (odd == value).all() and (wide == -value).all() and wide.flags.aligned
        addresses.add(odd.ctypes.data)
        del odd, wide
        theirs.send(None)
        ours.receive()
    ours.close()
    with pytest.raises(EOFError):
        theirs.receive()
    theirs.close()
    assert len(addresses) == 1


async def test_batched_functions_and_methods_run_in_workers():
    group = gr.InstanceGroup(placement=PROCESS)

    @gr.batched(instances=group)
    def describe(items):
        return (ValueError("odd") if item == 1 else (item, os.getpid()) for item in items)

    class Scaler:
        factor = 2

        @gr.batched(instances=group)
        def scale(self, items):
            return [item * self.factor for item in items]

    scaler = Scaler()
    scaler.factor = 3
    async with gr.Engine() as engine:
        await asyncio.gather(engine.load("d", describe), engine.load("s", scaler.scale))
        calls = describe("a"), describe(1), describe(threading.Lock()), scaler.scale(5)
        (item, pid), odd, lock, scaled = await asyncio.gather(*calls, return_exceptions=True)
    assert (item, scaled) == ("a", 15) and pid != os.getpid()
    assert isinstance(odd, gr.ModelError) and isinstance(odd.__cause__, ValueError)
    assert isinstance(lock, gr.InvalidRequest) and "cannot be pickled" in str(lock)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
async def test_adapters_run_in_workers(tmp_path):
    import onnx
    import torch

    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 1] x) => (float[N, 1] y)'
    onnx.save(onnx.parser.parse_model(graph + "{ y = Neg(x) }"), path := tmp_path / "m.onnx")
    linear = torch.nn.Linear(1, 1)
    module = torch.nn.Sequential(linear, torch.jit.script(torch.nn.Tanh()))
    declared = replace(placed(PROCESS), outputs=[gr.Output("y", "FP32", [1])])
    async with gr.Engine() as engine:
        negate, network = await asyncio.gather(
            engine.load("onnx", gr.OnnxModel(path), placed(PROCESS)),
            engine.load("torch", gr.TorchModel(module), declared),
        )
        assert await results(send(negate, 1, 2)) == [-1, -2]
        x = torch.ones(1, 1)
        torch.testing.assert_close((await network.infer({"x": x}))["y"], module(x))


SCRIPT = """
import asyncio, ctypes, dataclasses, os, subprocess, time
import numpy as np
import greenroom as gr

GROUP = gr.InstanceGroup(placement=gr.WorkerProcess())
UNIT = "m"

@dataclasses.dataclass
class Length:
    value: int
    def __str__(self):
        return f"{self.value} {UNIT}"

@gr.batched(instances=GROUP)
def double(lengths):
    return [Length(2 * length.value) for length in lengths]

class Hog(gr.Model):
    def execute(self, batch):
        helper = subprocess.Popen(["sleep", "600"])
        shared = "memfd:greenroom" in open("/proc/self/maps").read()
        print(shared, os.getpid(), helper.pid)
        ctypes.PyDLL(None).sleep(600)

async def main():
    global UNIT
    doubled = await double(Length(2))
    UNIT = "km"
    print(doubled, type(doubled) is Length, flush=True)
    async with gr.Engine() as engine:
        hog = await engine.load("hog", Hog(), gr.ModelConfig(instance_group=[GROUP]))
        if not os.fork():  # As a server that forks does. It must not keep the workers alive.
            os.read(0, 1)
            os._exit(0)
        await hog.infer({"x": np.ones(2**20)})

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can kill a child with the GIL held")
async def test_a_script_needs_no_main_guard_and_leaves_nothing_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as parent:
        try:
            assert parent.stdout.readline() == "4 km True\n"
            shared, worker, helper = parent.stdout.readline().split()
            children = psutil.Process(parent.pid).children()
            workers = [c.pid for c in children if os.getpgid(c.pid) == c.pid]
            mapped = {m.path for m in psutil.Process(int(worker)).memory_maps()}
        finally:
            parent.send_signal(signal.SIGKILL)
        assert shared == "True" and len(workers) == 2 and int(worker) in workers
        assert not [path for path in mapped if path.startswith("/dev/shm")]  # Nothing has a name.
        await eventually(lambda: not any(map(running, [*workers, helper])))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gr.InstanceGroup(placement="process"), "must be gr.WorkerProcess"),
        (lambda: gr.InstanceGroup(placement=gr.WorkerProcess), "must be gr.WorkerProcess"),
        (lambda: gr.InstanceGroup(device="cuda:1", placement=gr.RayActor()), "Ray chooses"),
        (lambda: gr.InstanceGroup(1, "cuda", placement=gr.RayActor(num_gpus=0)), "num_gpus=0"),
        (lambda: gr.RayActor(num_cpus=-1), "'num_cpus': -1"),
        (lambda: gr.RayActor(resources={"disk": "big"}), "'disk': 'big'"),
        (lambda: gr.RayActor(resources={"GPU": 1}), "write num_gpus="),
        (lambda: gr.RayActor(batches_in_flight=0), "1 or more"),
        (lambda: gr.RayActor(batches_in_flight=65), "the limit is 64"),
        (lambda: gr.RayActor(start_timeout=0), "above 0"),
    ],
)
def test_a_wrong_placement_is_refused(make, words):
    with pytest.raises(gr.ConfigError, match=words):
        make()

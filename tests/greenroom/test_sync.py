"""`.sync`: the engine and its handles, for threads that block."""

import asyncio
import inspect
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import greenroom as gr
from greenroom.api.handle import Handle
from support import Gate, Recorder, batching, engine_threads, rows, serving, until


def double(batch):
    return {"y": batch["x"] * 2}


def count(batch):
    for step in itertools.count():
        yield {"y": batch["x"] + step}


def running_total(batch):
    for request, x in zip(batch.requests, batch["x"]):
        request.state["total"] = request.state.get("total", 0) + int(x[0])
    return {"y": np.array([[request.state["total"]] for request in batch.requests])}


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def engine():
    with gr.Engine().sync as engine:
        yield engine


def test_a_script_gets_an_engine_with_a_thread_that_ends_with_it():
    before = set(engine_threads())
    with gr.Engine().sync as engine:
        model = engine.load("m", double, batching())
        assert model.infer(rows(2), request_id="a")["y"].item() == 4
        assert engine["m"].infer(rows(3))["y"].item() == 6 and "m" in engine
        assert engine.explain("a").seconds > 0
        model.update(instance_group=[gr.InstanceGroup(2)])
        assert len(engine.stats().models["m"].instances) == 2
        with pytest.raises(gr.InvalidRequest):
            model.infer({})
        started = set(engine_threads()) - before
    for thread in started:
        thread.join(20)
    assert started and not any(thread.is_alive() for thread in started) and "m" not in engine
    with pytest.raises(gr.Unavailable, match="has stopped"):
        model.infer(rows(1))
    with engine:
        assert engine.load("f", gr.batched(sorted))("again") == "again"
        with pytest.raises(gr.Unavailable):
            model.infer(rows(1))


def test_an_engine_that_has_not_started_says_how_to_start_it():
    with pytest.raises(gr.Unavailable, match=r"with gr.Engine\(\).sync"):
        gr.Engine().sync.load("m", double)


async def test_threads_share_batches_with_each_other_and_with_the_loop():
    async with serving(recorder := Recorder(ms=0), batching(4, max_queue_delay=20)) as (_, model):
        calls = [asyncio.to_thread(model.sync.infer, rows(value)) for value in range(3)]
        responses = await asyncio.gather(*calls, model.infer(rows(3)))
    assert [response["y"].item() for response in responses] == [0, 2, 4, 6]
    assert list(map(sorted, recorder.members)) == [[0, 1, 2, 3]]


async def test_on_the_loops_own_thread_it_raises():
    function = gr.batched(list)
    async with serving(double) as (engine, model):
        for call in (
            lambda: model.sync.infer(rows(1)),
            lambda: next(model.sync.map([rows(1)])),
            lambda: model.sync.stream(rows(1)).__enter__(),
            lambda: function.sync(1),
            engine.sync.stats,
            engine.sync.close,
        ):
            with pytest.raises(RuntimeError, match="await the call without"):
                call()
        assert (await model.infer(rows(1)))["y"].item() == 2


async def test_an_engine_with_its_own_thread_serves_a_thread_that_has_another_loop(engine):
    assert engine.load("m", double).infer(rows(1))["y"].item() == 2


def test_a_stream_is_read_in_order_and_leaving_it_cancels_it(engine):
    model = engine.load("m", count)
    with model.stream(rows(5)) as responses:
        assert [next(responses)["y"].item() for _ in range(3)] == [5, 6, 7]
    assert engine.stats().models["m"].cancelled == 1


def test_a_sequence_keeps_its_state_and_frees_its_slot(engine):
    config = gr.ModelConfig(max_batch_size=1, sequence_batching=gr.SequenceBatching())
    model = engine.load("m", running_total, config)
    with pytest.raises(KeyError), model.sequence("a") as sequence:
        assert [sequence.infer(rows(x))["y"].item() for x in (1, 2)] == [1, 3]
        saved = sequence.snapshot()
        raise KeyError(sequence.id)
    with model.sequence(resume=saved) as sequence:  # There is one slot.
        assert sequence.infer(rows(4), queue_timeout=20)["y"].item() == 7


def test_map_reads_its_source_lazily_on_the_callers_thread(engine):
    threads, source = set(), itertools.count()

    def items():
        for item in source:
            threads.add(threading.get_ident())
            yield item

    results = engine.load("f", gr.batched(max_batch_size=8)(list)).map(items())
    assert list(itertools.islice(results, 500)) == list(range(500))
    results.close()
    stats = engine.stats().models["f"]
    assert threads == {threading.get_ident()} and next(source) <= 500 + 200
    assert stats.pending == 0 and stats.batches < 250


def test_map_raises_errors_in_their_places_or_gives_them(engine):
    def items():
        yield from (1, 0, 2)
        raise OSError("the source's own")

    invert = engine.load("f", gr.batched(lambda items: [1 / item for item in items]))
    for keep, expected, raised in (
        (False, [float], gr.ModelError),
        (
            True,
            [float, gr.ModelError, float],
            OSError,
        ),
    ):
        given = []
        with pytest.raises(raised):
            for result in invert.map(items(), return_exceptions=keep):
                given.append(type(result))
        assert given == expected
    assert list(invert.map([])) == []


def test_a_repository_loads_and_unloads(engine, tmp_path):
    repository = engine.load_repository(tmp_path)
    assert (repository.index(), repository.errors, repository.path) == ([], {}, tmp_path)
    with pytest.raises(gr.Unavailable, match="missing"):
        repository.load("missing")


def test_a_call_ends_when_its_loop_does():
    async def main():
        await (engine := gr.Engine()).start()
        model = await engine.load("m", Recorder(ms=60_000))
        waiting = pool.submit(model.sync.infer, rows(1))
        await until(lambda: engine.stats().models["m"].running)
        return waiting

    with ThreadPoolExecutor(1) as pool:
        assert isinstance(asyncio.run(main()).exception(20), gr.Unavailable)


def test_a_call_ends_when_its_loop_is_left_stopped():
    gate, engine = Gate(), gr.Engine()
    with asyncio.Runner() as runner:
        runner.run(engine.start())
        model = runner.run(engine.load("m", gate))
        with pytest.raises(gr.Unavailable, match="not running"):
            model.sync.infer(rows(1))
        gate.open()
        runner.run(engine.aclose())


def handle_types(base=Handle):
    for kind in base.__subclasses__():
        yield from [*handle_types(kind)] or [kind]  # A base class is never given to a caller.


@pytest.mark.parametrize("kind", [gr.Engine, gr.SequenceHandle, *handle_types()])
def test_every_call_has_a_blocking_form(kind):
    def is_call(member):
        member = inspect.unwrap(member)
        return inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)

    blocking = inspect.signature(kind.sync.fget).return_annotation.partition("[")[0]
    blocking = getattr(sys.modules[kind.__module__], blocking)
    calls = {n for n, m in inspect.getmembers(kind, is_call) if n[0] != "_"}
    calls |= {"map", "stream", "sequence"} & set(dir(kind))
    assert calls - set(dir(blocking)) <= {"aclose", "install", "reload_inherited"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_cancels_the_call_and_closes_the_engine_with_no_grace():
    program = """
import asyncio, os, signal, greenroom as gr
signal.signal(signal.SIGINT, signal.default_int_handler)
@gr.batched(instances=2)
async def hang(items):
    await asyncio.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)
    await asyncio.sleep(1000)
try:
    with gr.Engine().sync as engine:
        handle = engine.load("f", hang)
        try:
            handle(1)
        except KeyboardInterrupt:
            print(engine.stats().models["f"].cancelled)
        list(handle.map([2]))
except KeyboardInterrupt:
    print("f" in engine)
"""
    assert run(program) == ["1", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_after_a_fork_an_engine_with_its_own_thread_reloads_its_models():
    program = """
import os, sys, warnings, numpy as np, greenroom as gr
from concurrent.futures import ThreadPoolExecutor
warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside a thread.
class Where(gr.Model):
    def load(self, instance):
        self.process = os.getpid()
    def execute(self, batch):
        return {"y": batch["x"] * (self.process == os.getpid())}
x, y = [gr.Input("x", "FP64", [1])], [gr.Output("y", "FP64", [1])]
lone, loaded = gr.batched(list), gr.batched(list)
engine = gr.Engine().sync
engine.start()
inner = gr.ModelConfig(inputs=x, outputs=y)
engine.load("inner", Where(), inner)
step = gr.EnsembleStep("inner", {"x": "x"}, {"y": "y"})
outer = engine.load("outer", gr.ModelConfig(inputs=x, outputs=y, ensemble_scheduling=[step]))
engine.unload("inner")
engine.load("inner", Where(), inner)  # Now it comes after the ensemble that needs it.
handle = engine.load("f", loaded).with_options(queue_timeout=20)
def use(_):
    return outer.infer({"x": np.ones(1)})["y"].item(), lone.sync(2), handle(3), loaded.sync(4)
def report():
    with ThreadPoolExecutor(3) as pool:
        print(*set(pool.map(use, range(3))), engine.stats().models["f"].succeeded, flush=True)
report()
for generation in range(2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        break
    report()
report()
"""
    assert run(program) == [f"(1.0, 2, 3, 4) {calls}" for calls in (6, 6, 6, 12, 12, 12)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_after_a_fork_an_engine_on_its_services_loop_refuses():
    program = """
import asyncio, os, warnings, greenroom as gr
warnings.simplefilter("ignore", DeprecationWarning)
async def main():
    async with gr.Engine() as engine:
        handle = await engine.load("f", gr.batched(list))
        if not (child := os.fork()):
            try:
                handle.sync(1)
            except gr.Unavailable as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
asyncio.run(main())
"""
    assert "another process" in run(program)[0]

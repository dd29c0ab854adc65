import asyncio
import random
import time
from functools import partial

import pytest
import uvloop

from greenroom_runtime import clock as clock_module
from greenroom_runtime import timers
from greenroom_runtime.actor import MESSAGES_PER_SLICE, Actor, direct_call
from greenroom_runtime.clock import Alarm, Clock
from greenroom_runtime.extras import require
from greenroom_runtime.supervisor import MAX_RESTARTS, Supervisor
from greenroom_runtime.tensors.memory import BufferPool


class Logger(Actor):
    kind = "Logger"

    def __init__(self, supervisor):
        super().__init__("logger", supervisor)
        self.log = []

    def receive(self, message):
        if message == "crash":
            raise ValueError(message)
        self.log.append(message)

    @direct_call
    def note(self, what):
        if what == "crash once" and "restarted" not in self.log:
            raise ValueError("the caller's secret")
        self.log.append(what)

    def after_messages(self):
        self.log.append("settled")

    def restart(self, error):
        self.log.append("restarted")

    def give_up(self, error):
        self.log.append("gave up")


@pytest.fixture
async def supervisor():
    made = Supervisor(trace_capacity=4, on_stop=lambda: None)
    yield made
    made.stop()
    await made.stopped_fully()


async def test_a_mailbox_is_drained_in_bulk_but_yields_after_a_slice(supervisor):
    actor = Logger(supervisor)
    for number in range(MESSAGES_PER_SLICE + 1):
        actor.send(number)
    supervisor.loop.call_soon(actor.log.append, "other work")
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    first = list(range(MESSAGES_PER_SLICE))
    assert actor.log == [*first, "settled", "other work", MESSAGES_PER_SLICE, "settled"]


@pytest.mark.crashes
@pytest.mark.looptime
@pytest.mark.parametrize(("gap_seconds", "survives"), [(1, False), (20, True)])
async def test_an_actor_restarts_up_to_a_limit_in_each_window(gap_seconds, survives):
    supervisor = Supervisor(trace_capacity=4, on_stop=lambda: None)
    actor = Logger(supervisor)
    for number in range(MAX_RESTARTS + 1):
        actor.crashed(ValueError())
        actor.send(number)
        await asyncio.sleep(gap_seconds)
    handled = [entry for entry in actor.log if entry not in ("settled", "restarted")]
    assert handled == [*range(MAX_RESTARTS), MAX_RESTARTS if survives else "gave up"]
    assert [crash.restarted for crash in supervisor.trace.records()] == [True] * 3 + [survives]
    supervisor.stop()
    await supervisor.stopped_fully()


@pytest.mark.crashes
async def test_a_message_that_crashes_its_actor_is_tried_once_more_and_then_dropped(supervisor):
    actor = Logger(supervisor)
    actor.deliver("crash")
    actor.deliver("next")
    for _ in range(2):
        await asyncio.sleep(0)
    assert actor.log == ["restarted", "restarted", "next", "settled"]


@pytest.mark.crashes
async def test_a_direct_calls_crash_is_the_callees_and_later_calls_keep_their_order(
    supervisor, caplog
):
    actor = Logger(supervisor)
    actor.note("crash once")
    actor.note("later")
    await asyncio.sleep(0)
    assert actor.log == ["restarted", "crash once", "later", "settled"]
    (snapshot,) = supervisor.snapshots()
    assert (snapshot.restarts, snapshot.last_error) == (1, "ValueError in Logger.note")
    assert "secret" in caplog.text and "secret" not in repr(supervisor.trace.records())


async def test_background_work_that_fails_does_not_reach_the_host_or_its_siblings(supervisor):
    async def fail():
        raise OSError

    sibling = supervisor.spawn(partial(asyncio.sleep, 0.01, "done"))
    with pytest.raises(OSError):
        await supervisor.spawn(fail)
    assert await sibling == "done"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("timer", [timers.precise_timer, timers.ThreadTimer])
def test_real_alarms_ring_in_order_never_early_and_without_the_loops_timers(
    run, timer, monkeypatch
):
    monkeypatch.setattr(clock_module, "precise_timer", timer)

    async def main():
        clock, rung, done = Clock(asyncio.get_running_loop()), [], asyncio.Event()
        assert not isinstance(clock._timer, timers.LoopTimer)
        start = clock.now()
        due = {name: start + us * 1000 for name, us in zip("cabx", (700, 100, 300, 200))}
        alarms = {n: Alarm(clock, lambda n=n: rung.append((n, time.monotonic_ns()))) for n in due}
        for name, alarm in alarms.items():
            alarm.set(due[name])
        alarms["x"].set(None)
        Alarm(clock, done.set).set(start + 900_000)
        await done.wait()
        clock.close()
        assert [name for name, _ in rung] == ["a", "b", "c"]
        assert all(at_ns >= due[name] for name, at_ns in rung)

    run(main())


@pytest.mark.parametrize("max_bytes", [0, 5000, 10**6])
def test_a_pool_keeps_its_limit_and_conserves_its_blocks(max_bytes):
    allocated, chooser, leases = {}, random.Random(max_bytes), []

    def allocate(nbytes):
        allocated[block := object()] = nbytes
        return block

    pool = BufferPool(allocate, allocated.pop, max_bytes)
    for _ in range(2000):
        if leases and chooser.random() < 0.5:
            pool.give_back(leases.pop(chooser.randrange(len(leases))))
        else:
            leases.append(pool.take(nbytes := chooser.randrange(3000)))
            assert allocated[leases[-1].block] >= nbytes
        direct = sum(lease.nbytes for lease in leases if not lease.pooled)
        assert sum(allocated.values()) - direct == pool.pooled_bytes <= max_bytes
        assert len({lease.block for lease in leases}) == len(leases)
    pool.close()
    for lease in leases:
        pool.give_back(lease)
    assert (allocated, pool.lent_bytes, pool.pooled_bytes) == ({}, 0, 0)


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(ImportError, match="'onnx' extra"):
        require("no_such_module", extra="onnx", needed_for="This")

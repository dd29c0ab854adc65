import asyncio

import numpy as np
import pytest

import greenroom as gr
import probes
from support import at, now_ms, outcomes, rows, serving, waits

pytestmark = pytest.mark.looptime

TOTAL = gr.State("before", "after", "FP32", [1])


def stateful(max_batch_size=4, instances=1, config=None, **settings):
    return gr.ModelConfig(
        max_batch_size=max_batch_size,
        sequence_batching=gr.SequenceBatching(**settings),
        instance_group=[gr.InstanceGroup(instances)],
        **(config or {}),
    )


def slots(count, **options):
    return gr.Oldest(max_candidate_sequences=count, **options)


class Summer(gr.Model):
    """A running sum, in implicit state if there is any, else in the state dict. 13 fails."""

    def __init__(self, ms=100, version=1):
        self.ms, self.version = ms, version
        self.log = []
        self.sizes = []

    async def execute(self, batch):
        self.sizes.append(batch.size)
        steps = list(filter(None, batch.requests))
        self.log += [("start", step.sequence_id) for step in steps if step.start]
        await asyncio.sleep(1e6 if 99 in batch["x"] else self.ms / 1000)
        if "before" in batch:
            totals = batch["before"] + batch["x"]
        else:
            for step in steps:
                step.state["sum"] = step.state.get("sum", 0) + batch["x"][step.rows].sum()
            totals = np.array([[r.state["sum"] if r else 0] for r in batch.requests], np.float32)
        if 13 in batch["x"]:
            raise ValueError("unlucky")
        where = np.full((len(totals), 2), (self.version, batch.instance))
        return {"y": totals, "where": where} | ({"after": totals} if "before" in batch else {})

    def release(self, sequence_id, why):
        self.log.append((why, sequence_id))

    async def unload(self):
        self.log.append(("unload", self.version))

    @property
    def released(self):
        return [entry for entry in self.log if entry[0] not in ("start", "unload")]


async def total(call):
    return (await call)["y"].item()


@pytest.mark.parametrize("strategy", [{}, {"direct": gr.Direct()}])
async def test_a_held_sequence_keeps_its_state_and_ends_with_no_rows(strategy):
    summer = Summer()
    async with serving(summer, stateful(**strategy)) as (engine, model):
        async with model.sequence() as first, model.sequence() as second:
            calls = first.infer(rows(1)), second.infer(rows(10)), first.infer(rows(2))
            assert await asyncio.gather(*map(total, calls)) == [1, 10, 3]
            await asyncio.sleep(3600)
            assert await asyncio.gather(total(first.end()), total(second.infer(rows(5)))) == [3, 15]
            with pytest.raises(gr.InvalidRequest, match="has ended"):
                await first.infer(rows(1))
        await asyncio.sleep(0.001)
        assert summer.released == [("ended", first.id), ("closed", second.id)]
        assert engine.stats().models["m"].sequences.live == 0


async def test_a_last_step_with_no_rows_has_empty_inputs_in_the_usual_shapes():
    seen = []

    async def model(batch):
        seen.append((batch.size, batch["x"].shape, batch["END"].shape, batch.requests[0].end))
        return {"y": batch["x"]}

    declared = {"inputs": [gr.Input("x", "FP32", [-1])]}
    config = stateful(config=declared, control_input=[gr.Control("END", "END")])
    async with serving(model, config) as (_, handle):
        async with handle.sequence() as sequence:
            await sequence.infer({"x": np.ones((1, 3), "f")})
            assert (await sequence.end())["y"].shape == (0, 3)
        async with handle.sequence() as unstarted:
            await unstarted.end()
    assert seen[1:] == [(0, (0, 3), (0, 1), True), (0, (0, 0), (0, 1), True)]


@pytest.mark.parametrize(("candidates", "sizes"), [(100, [100]), (12, [12] * 8 + [4])])
async def test_many_live_sequences_batch_together_up_to_the_candidate_limit(candidates, sizes):
    summer = Summer()
    config = stateful(100, oldest=slots(candidates, max_queue_delay=0.02))
    async with serving(summer, config) as (engine, model):
        options = {"start": True, "end": True}
        await outcomes(
            *(
                at(i / 10, model.infer, rows(1), sequence_id=i, request_id=i, **options)
                for i in range(1, 101)
            )
        )
        assert ("max_candidate_sequences" in str(engine.explain(100))) == (candidates == 12)
    assert summer.sizes == sizes


async def test_release_is_called_once_with_its_cause_before_the_slot_is_reused():
    summer = Summer()
    engine = gr.Engine()
    await engine.start()
    model = await engine.load("m", summer, stateful(oldest=slots(1)))
    calls = [
        at(i, model.infer, rows(1), sequence_id=i, start=True, end=i == 1) for i in (1, 2, 3, 4)
    ]
    await asyncio.sleep(1.25)
    calls[2].cancel()
    await calls[3]
    await model.infer(rows(1), sequence_id=4, start=True)
    await engine.aclose(grace=0.5)
    assert summer.log == [
        *[("start", 1), ("ended", 1), ("start", 2), ("expired", 2), ("start", 3), ("cancelled", 3)],
        *[("start", 4), ("restarted", 4), ("start", 4), ("shutdown", 4), ("unload", 1)],
    ]


async def test_errors_tell_apart_never_started_ended_and_expired():
    async with serving(Summer(3000), stateful(1, max_sequence_idle=1)) as (_, model):
        with pytest.raises(gr.InvalidRequest, match=r"never started.*START"):
            await model.infer(rows(1), sequence_id="a")
        await model.infer(rows(1), sequence_id="a", start=True)
        other = at(3000, model.infer, rows(1), sequence_id="b", start=True, end=True)
        await asyncio.sleep(0.1)
        assert await total(model.infer(rows(1), sequence_id="a")) == 2  # It waited for 2.9 s.
        await other
        await asyncio.sleep(2)
        with pytest.raises(gr.InvalidRequest, match=r"expired.* 2 s, and max_sequence_idle is 1 s"):
            await model.infer(rows(1), sequence_id="a")
        with pytest.raises(gr.InvalidRequest, match="'b' has ended"):
            await model.infer(rows(1), sequence_id="b")


async def test_a_held_sequence_expires_only_where_a_limit_is_set():
    async with serving(Summer(), stateful(max_sequence_idle=2)) as (_, m), m.sequence() as sequence:
        await sequence.infer(rows(1))
        await asyncio.sleep(2.001)
        with pytest.raises(gr.InvalidRequest, match="expired"):
            await sequence.infer(rows(1))


@pytest.mark.parametrize(
    ("data_type", "sequence_id", "message"),
    [
        ("INT32", 2**31, "does not fit"),
        ("UINT32", 2**32, "does not fit"),
        ("INT64", 2**63, "does not fit"),
        ("UINT64", "name", "does not fit"),
        ("UINT64", 2**64, "below 2"),
        ("UINT64", 0, "not zero or empty"),
        ("BYTES", 7, "must be a string"),
        ("BYTES", "", "not zero or empty"),
    ],
)
async def test_an_id_is_never_cut_to_fit_its_control(data_type, sequence_id, message):
    async def model(batch):
        return {"y": batch["ID"]}

    config = stateful(control_input=[gr.Control("ID", "CORRID", data_type)])
    async with serving(model, config) as (_, handle):
        with pytest.raises(gr.InvalidRequest, match=message):
            await handle.infer(rows(1), sequence_id=sequence_id, start=True)
        async with handle.sequence() as sequence:
            assert int(await total(sequence.infer(rows(1)))) == int(sequence.id)


async def test_the_backlog_has_a_limit_and_a_timeout_that_fails_the_whole_sequence():
    async with serving(Summer(), stateful(oldest=slots(1), max_backlog=1)) as (engine, model):
        ended = await outcomes(
            at(0, model.infer, rows(1), sequence_id=1, start=True),
            at(1, model.infer, rows(1), sequence_id=2, start=True, request_id="first"),
            at(2, model.infer, rows(1), sequence_id=3, start=True),
            at(3, model.infer, rows(1), sequence_id=2, queue_timeout=0.2),
            at(300, model.infer, rows(1), sequence_id=2),
        )
        assert waits(engine, "first") == [("candidate_limit", 202)]
    timed_out = (203, gr.QueueTimeout)
    assert ended == [(100, "ok"), timed_out, (2, gr.QueueFull), timed_out, (300, gr.InvalidRequest)]


async def test_cancelling_a_queued_step_keeps_the_sequence_but_a_dispatched_one_ends_it():
    async with serving(Summer(), stateful()) as (engine, model), model.sequence() as sequence:
        first, second = at(0, sequence.infer, rows(1)), at(1, sequence.infer, rows(10))
        third = at(2, sequence.infer, rows(100), request_id="third")
        await asyncio.sleep(0.05)
        second.cancel()
        assert [(await call)[1]["y"].item() for call in (first, third)] == [1, 101]
        assert waits(engine, "third") == [("previous_step", 98)]
        running, behind = at(200, sequence.infer, rows(1)), at(201, sequence.infer, rows(1))
        await asyncio.sleep(0.05)
        running.cancel()
        ms, error = await behind
        assert ms == 250 and "was cancelled" in str(error)


async def test_a_whole_sequence_can_be_cancelled():
    summer = Summer()
    async with serving(summer, stateful(oldest=slots(1))) as (_, model):
        calls = [at(i, model.infer, rows(1), sequence_id=7, start=not i) for i in range(3)]
        again = at(60, model.infer, rows(5), sequence_id=7, start=True, end=True)
        await asyncio.sleep(0.05)
        model.cancel_sequence(7)
        assert await outcomes(*calls) == [(50, gr.InvalidRequest)] * 3
        ms, response = await again
        assert (ms, response["y"].item()) == (200, 5)
        with pytest.raises(gr.InvalidRequest, match="has ended"):
            model.cancel_sequence(7)
    assert summer.released == [("cancelled", 7), ("ended", 7)]


@pytest.mark.parametrize("state", [[], [TOTAL]])
async def test_a_failed_step_leaves_the_state_as_it_was(state):
    summer = Summer()
    async with serving(summer, stateful(state=state)) as (_, model), model.sequence() as sequence:
        results = await asyncio.gather(*(at(0, sequence.infer, rows(v)) for v in (13, 1, 13, 2)))
    assert [type(r) for _, r in results[::2]] == [gr.ModelError] * 2
    assert [r["y"].item() for _, r in results[1::2]] == [1, 3]
    assert len(summer.sizes) == 4
    assert summer.log[:2] == [("start", sequence.id)] * 2  # The failed START is carried over.


async def test_state_outputs_reach_the_caller_only_if_declared():
    outputs = [gr.Output("y", "FP32", [1]), gr.Output("after", "FP32", [1])]
    for config, names in ({}, ["y", "where"]), ({"outputs": outputs}, ["y", "after"]):
        async with serving(Summer(), stateful(config=config, state=[TOTAL])) as (_, model):
            async with model.sequence() as sequence:
                response = await sequence.infer(rows(1))
                assert list(response) == names
                for array in response.values():
                    array += 50
                assert await total(sequence.infer(rows(1), outputs=["y"])) == 2
                with pytest.raises(gr.InvalidRequest, match="scheduler supplies"):
                    await sequence.infer(rows(1) | {"before": np.ones((1, 1), "f")})


async def test_states_of_different_shapes_do_not_share_a_batch():
    sizes = []

    async def model(batch):
        sizes.append(batch["before"].shape)
        history = np.concatenate([batch["before"], batch["x"]], 1)
        return {"y": history, "after": history}

    state = gr.State("before", "after", "FP32", [-1], initial_state=gr.InitialState([0]))
    async with serving(model, stateful(state=[state])) as (_, handle):
        async with handle.sequence() as a, handle.sequence() as b:
            await a.infer(rows(1))
            responses = await asyncio.gather(a.infer(rows(2)), b.infer(rows(3)))
    assert [response["y"].tolist() for response in responses] == [[[1, 2]], [[3]]]
    assert sizes == [(1, 0), (1, 1), (1, 0)]


@pytest.mark.parametrize(
    ("data_type", "data", "expected"),
    [
        ("INT16", b"\1\0\2\0", [[1, 2]]),
        ("INT16", b"\1\0\2\0spare", [[1, 2]]),
        ("BYTES", b"\2\0\0\0hi\0\0\0\0", [[b"hi", b""]]),
        ("INT16", b"\1\0\2", "needs 4 bytes.*has 3"),
        ("BYTES", b"\2\0\0\0hi", "must be 2 strings"),
        ("BYTES", b"\xff\0\0\0hi", "must be 2 strings"),
        ("INT32", b"\x93NUMPY\1\0", "npy file"),
        ("INT16", None, "cannot be read"),
    ],
)
async def test_an_initial_state_file_is_checked_at_load(data_type, data, expected, tmp_path):
    async def model(batch):
        return {"y": batch["before"]}

    if data is not None:
        (tmp_path / "state").write_bytes(data)
    initial = gr.InitialState([2], tmp_path / "state")
    config = stateful(state=[gr.State("before", "after", data_type, [2], initial_state=initial)])
    async with gr.Engine() as engine:
        if isinstance(expected, str):
            with pytest.raises(gr.ConfigError, match=expected):
                await engine.load("m", model, config)
            return
        async with (await engine.load("m", model, config)).sequence() as sequence:
            assert (await sequence.infer(rows(0)))["y"].tolist() == expected


class Iterating(Summer):
    async def execute(self, batch):
        self.sizes.append(batch.size)
        await asyncio.sleep(0.1)
        for request in batch.requests:
            request.state["n"] = request.state.get("n", 0) + 1
            if request.state["n"] < batch["x"][request.rows].item():
                request.reschedule()
        return {"y": np.array([[request.state["n"]] for request in batch.requests])}


async def test_a_lone_request_with_both_flags_iterates_and_frees_its_slot_once():
    iterating = Iterating()
    async with serving(iterating, stateful(iterative_sequence=True)) as (engine, model):
        response = await model.infer(rows(4), sequence_id=1, start=True, end=True)
        assert (now_ms(), response["y"].item()) == (400, 4)
        assert waits(engine, response.id) == [("iterating", 300)]
    assert iterating.sizes == [1] * 4 and iterating.released == [("ended", 1)]


async def test_iterative_requests_join_and_leave_batches_and_a_slow_reader_pauses_alone():
    iterating = Iterating()
    config = stateful(iterative_sequence=True, config={"stream_window": 2})
    async with serving(iterating, config) as (_, model), model.stream(rows(5)) as slow:
        assert await outcomes(at(50, model.infer, rows(3))) == [(400, "ok")]
        assert iterating.sizes == [1, 2, 1, 1]
        assert [response["y"].item() async for response in slow] == [1, 2, 3, 4, 5]


async def test_rescheduling_needs_the_setting():
    async with serving(Iterating(), stateful()) as (_, model), model.sequence() as sequence:
        with pytest.raises(gr.ModelError, match="iterative_sequence"):
            await sequence.infer(rows(2))


async def test_a_streaming_step_writes_its_state_when_it_ends():
    async def model(batch):
        yield {"y": batch["before"]}
        yield {"after": batch["before"] + batch["x"]}

    async with (
        serving(model, stateful(state=[TOTAL])) as (_, handle),
        handle.sequence() as sequence,
    ):
        for expected in 0, 2, 4:
            async with sequence.stream(rows(2)) as responses:
                assert [response["y"].item() async for response in responses] == [expected]


@pytest.mark.parametrize(("state", "finishes_on"), [([], 1), ([TOTAL], 2)])
async def test_a_swap_moves_implicit_state_and_lets_other_sequences_finish(state, finishes_on):
    old, new = Summer(version=1), Summer(version=2)
    async with serving(old, stateful(state=state)) as (engine, model):
        await model.infer(rows(1), sequence_id=1, start=True)
        running = at(100, model.infer, rows(2), sequence_id=1)
        await asyncio.sleep(0.05)
        await engine.load("m", new, stateful(state=state))
        await running
        last = await model.infer(rows(3), sequence_id=1, end=True)
        fresh = await model.infer(rows(3), sequence_id=2, start=True, end=True)
        assert (last["y"].item(), last["where"][0, 0]) == (6, finishes_on)
        assert (fresh["y"].item(), fresh["where"][0, 0]) == (3, 2)
        assert old.log[-1] == ("unload", 1)
    assert old.released + new.released == [("ended", 1), ("ended", 2)]


async def test_implicit_state_stays_with_the_old_model_when_its_specification_changes():
    wider = gr.State("before", "after", "FP32", [-1])
    async with serving(Summer(), stateful(state=[TOTAL])) as (engine, m), m.sequence() as sequence:
        await sequence.infer(rows(1))
        await engine.load("m", Summer(version=2), stateful(state=[wider]))
        assert (await sequence.infer(rows(1)))["where"][0, 0] == 1


async def test_new_instances_take_the_backlog_and_old_ones_finish_before_they_retire():
    class Flaky(Summer):
        async def load(self, instance):
            if instance.index == 1:
                raise OSError("no memory")

    summer = Flaky()
    async with serving(summer, stateful(oldest=slots(1))) as (engine, model):
        async with model.sequence() as first, model.sequence() as second:
            await first.infer(rows(1))
            waiting = at(100, second.infer, rows(5))
            await asyncio.sleep(0.1)
            await model.update(instance_group=[gr.InstanceGroup(3)])
            ms, response = await waiting
            assert (ms, response["where"][0, 1]) == (300, 2)
            await model.update(instance_group=[gr.InstanceGroup(1)])
            assert [i.state for i in engine.stats().models["m"].instances] == ["idle", "retiring"]
            assert await total(second.infer(rows(5), end=True)) == 10
            await asyncio.sleep(0.001)
            assert [i.index for i in engine.stats().models["m"].instances] == [0]
            assert summer.log[-2:] == [("ended", second.id), ("unload", 1)]


async def test_implicit_state_survives_a_hung_instance():
    summer = Summer()
    config = stateful(1, state=[TOTAL], config={"execution_timeout": 1})
    async with serving(summer, config) as (_, model), model.sequence() as sequence:
        await sequence.infer(rows(4))
        with pytest.raises(gr.ModelError, match="execution_timeout"):
            await sequence.infer(rows(99))
        assert await total(sequence.infer(rows(1), end=True)) == 5
    assert summer.released == [("ended", sequence.id)]


async def test_a_sequence_whose_state_was_inside_the_model_is_told_that_it_is_lost():
    class Inside(Summer):
        async def execute(self, batch):
            await asyncio.sleep(batch["x"].item())
            return {"y": batch["x"]}

    inside = Inside()
    async with serving(inside, stateful(1, config={"execution_timeout": 1})) as (_, model):
        async with model.sequence() as idle, model.sequence() as hung:
            await idle.infer(rows(0))
            assert await outcomes(at(0, hung.infer, rows(9))) == [(1000, gr.ModelError)]
            for sequence in idle, hung:
                with pytest.raises(gr.InvalidRequest, match="lost its state"):
                    await sequence.infer(rows(0))
            await asyncio.sleep(0.001)
    assert sorted(inside.released) == sorted([("lost", idle.id), ("lost", hung.id)])


async def test_stopping_lets_sequences_in_flight_finish_and_refuses_new_ones():
    async with serving(Summer(), stateful()) as (engine, model), model.sequence() as sequence:
        await sequence.infer(rows(1))
        closing = asyncio.create_task(engine.aclose(grace=5))
        await asyncio.sleep(1)
        with pytest.raises(gr.Unavailable):
            await model.infer(rows(1), sequence_id=5, start=True)
        assert await total(sequence.infer(rows(2), end=True)) == 3
        await closing
        assert now_ms() == 1200


async def test_a_warm_up_is_a_whole_sequence():
    summer = Summer()
    config = stateful(state=[TOTAL], config={"model_warmup": [gr.Warmup(rows(1))]})
    async with serving(summer, config):
        await asyncio.sleep(0.001)
        assert [what for what, _ in summer.log] == ["start", "ended"]


async def test_a_stateless_model_has_no_sequences():
    async with serving(Summer()) as (_, model):
        with pytest.raises(gr.InvalidRequest, match="not stateful"):
            model.sequence()


async def test_a_streaming_step_that_has_finished_is_not_undone_or_held_by_its_neighbour():
    async def model(batch):
        batch.requests[0].finish()
        yield {"y": batch["before"] + batch["x"], "after": batch["before"] + batch["x"]}
        if batch.size > 1:
            raise ValueError

    async def step(sequence, inputs, **options):
        async with sequence.stream(inputs, **options) as responses:
            return [response["y"].tolist() async for response in responses]

    async with serving(model, stateful(state=[TOTAL])) as (_, handle):
        async with handle.sequence() as a, handle.sequence() as b:
            ended = await outcomes(at(0, step, a, rows(1)), at(0, step, b, rows(1)))
            assert ended == [(0, "ok"), (0, gr.ModelError)]
            assert await step(a, rows(10)) == [[[11]]]
            assert await step(a, None, end=True) == [[]]


async def test_a_step_cancelled_as_its_answer_arrives_still_ends_its_sequence():
    async with serving(Summer(), stateful()) as (engine, model), model.sequence() as sequence:
        call = asyncio.create_task(sequence.infer(rows(1)))
        await asyncio.sleep(0.05)
        finish = (table := probes.endpoint(model).requests).finish
        table.finish = lambda *given: (finish(*given), call.cancel())
        await asyncio.gather(call, return_exceptions=True)
        assert call.cancelled() and engine.stats().models["m"].succeeded == 1
        with pytest.raises(gr.InvalidRequest, match="was cancelled"):
            await sequence.infer(rows(1))


@pytest.mark.parametrize("end", [False, True])
async def test_after_a_swap_a_start_on_a_known_id_runs_on_the_new_model(end):
    old = Summer()
    async with serving(old, stateful()) as (engine, model):
        first = at(0, model.infer, rows(1), sequence_id=1, start=True, end=end)
        await asyncio.sleep(0.01)
        await engine.load("m", Summer(version=2), stateful())
        response = await model.infer(rows(5), sequence_id=1, start=True)
        assert (now_ms(), response["y"].item(), response["where"][0, 0]) == (200, 5, 2)
        assert await total(model.infer(rows(5), sequence_id=1, end=True)) == 10
        assert await outcomes(first) == [(100, "ok")]
    assert old.released == [("ended" if end else "restarted", 1)]


async def test_a_sequence_keeps_its_old_slot_until_the_new_model_has_one():
    async with serving(Summer(), stateful(state=[TOTAL])) as (engine, model):
        async with model.sequence() as a, model.sequence() as b:
            await asyncio.gather(a.infer(rows(1)), b.infer(rows(1)))
            await engine.load("m", Summer(version=2), stateful(state=[TOTAL], oldest=slots(1)))
            assert (await b.infer(rows(1)))["where"][0, 0] == 1
            await a.infer(rows(1), end=True)
            await b.infer(rows(1))
            last = await b.infer(rows(1))
            assert (last["y"].item(), last["where"][0, 0]) == (4, 2)


async def test_a_reused_id_keeps_its_place_in_the_backlog_and_waits_without_a_timeout():
    async def model(batch):
        await asyncio.sleep(0.1)
        return {"y": batch["x"]}

    flags = {"start": True, "end": True}
    async with serving(model, stateful(oldest=slots(1))) as (_, handle):
        calls = [
            at(ms, handle.infer, rows(0), sequence_id=sequence_id, queue_timeout=timeout, **flags)
            for ms, sequence_id, timeout in [(0, 1, None), (1, 1, 0.01), (2, 2, None)]
        ]
        assert await outcomes(*calls) == [(100, "ok"), (200, "ok"), (300, "ok")]


async def test_a_sequence_does_not_expire_while_its_reply_is_held_back():
    config = stateful(iterative_sequence=True, oldest=gr.Oldest(preserve_ordering=True))
    async with serving(Iterating(), config) as (_, model):
        long = at(0, model.infer, rows(25))
        await asyncio.sleep(0.01)
        await model.infer(rows(1), sequence_id=1, start=True)
        assert now_ms() == 2500 and await total(model.infer(rows(1), sequence_id=1)) == 2
        await long


@pytest.mark.parametrize("max_batch_size", [0, 4])
@pytest.mark.parametrize("strategy", [{}, {"direct": gr.Direct()}])
async def test_a_step_with_no_rows_can_be_answered_in_a_list(strategy, max_batch_size):
    async def model(batch):
        (step,) = batch.requests
        return [{"y": batch["x"][step.rows], "after": batch["before"][step.rows]}]

    outputs = {"outputs": [gr.Output("y", "FP32", [1] if max_batch_size else [-1, 1])]}
    state = gr.State("before", "after", "FP32", [1] if max_batch_size else [-1])
    config = stateful(max_batch_size, config=outputs, state=[state], **strategy)
    async with serving(model, config) as (_, handle), handle.sequence() as sequence:
        await sequence.infer(rows(1))
        with pytest.raises(gr.InvalidRequest, match="no output 'z'"):
            await sequence.end(outputs=["z"])
        assert (await sequence.end())["y"].shape == (0, 1)


async def test_state_that_is_also_an_output_must_agree_and_unwritten_state_is_reported(caplog):
    async def model(batch):
        return {"y": batch["before"], "aftr": batch["x"]}

    async with serving(model, stateful(state=[TOTAL])) as (engine, handle):
        async with handle.sequence() as sequence:
            assert [await total(sequence.infer(rows(1))) for _ in range(2)] == [0, 0]
        assert caplog.text.count("did not return the state ['after']") == 1
        outputs = {"outputs": [gr.Output("after", "FP64", [1])]}
        with pytest.raises(gr.ConfigError, match="Make them agree"):
            await engine.load("m", model, stateful(config=outputs, state=[TOTAL]))

"""Replays recordings of the real Triton server on virtual time."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

import greenroom as gr
from support import at, now_ms, serving

FILES = sorted((Path(__file__).parent / "scenarios").glob("*.json"))
OUTCOMES = {gr.InvalidRequest: "invalid", gr.QueueFull: "queue_full", gr.QueueTimeout: "timeout"}

# For each accident: our batches as (ms, members), and the requests that fail, with when and how.
INSTEAD = {
    "delay_passed_late_arrival_left_out": ([(300, "a"), (1100, "bc")], {}),
    "direct_id_reused_before_end_runs": ([(0, "a"), (500, "b"), (1000, "c")], {}),
    "direct_idle_during_execution": ([(0, "a"), (700, "b")], {}),
    "direct_unequal_shapes_last_slot": ([(0, "a"), (400, "c"), (800, "-b")], {}),
    "oldest_slot_inherited_before_end_runs": ([(0, "a"), (400, "bc")], {}),
    "optional_splits_batch": ([(200, "ab"), (800, "cd")], {}),
    "preferred_no_delay_while_busy": ([(0, "a"), (900, "bcde"), (1800, "fg"), (2700, "h")], {}),
    "timeout_expired_holds_queue_place": (
        [(0, "a"), (900, "d")],
        {"b": (300, "timeout"), "c": (600, "timeout")},
    ),
    "timeout_override_without_default": ([(0, "a"), (600, "c")], {"b": (300, "timeout")}),
    "timeout_reject_while_busy": (
        [(0, "a"), (1400, "d")],
        {"b": (300, "timeout"), "c": (900, "timeout")},
    ),
}


async def replay(scenario, folder):
    (folder / "config.pbtxt").write_text(scenario["config"])
    config = gr.ModelConfig.from_pbtxt(folder / "config.pbtxt")
    arrivals = {arrival["id"]: arrival for arrival in scenario["arrivals"]}
    inputs = {
        name: {k: np.full(v["shape"], v["fill"], v["dtype"]) for k, v in arrival["inputs"].items()}
        for name, arrival in arrivals.items()
    }
    batches, instances, order = [], [], []

    async def model(batch):
        names = [request and request.id for request in batch.requests]
        if batch.instance not in instances:
            instances.append(batch.instance)
        seen = {"at_ms": now_ms(), "instance": instances.index(batch.instance), "requests": names}
        batches.append(seen | {"tensors": dict(batch)})
        longest = max(arrivals[name].get("exec_ms", 0) for name in names if name)
        await asyncio.sleep(max(scenario["exec_ms"], longest) / 1000)
        if config.inputs[0].allow_ragged_batch:
            shapes = [inputs[name]["INPUT0"].shape for name in names]
            parts = np.split(batch["INPUT0"], np.cumsum([np.prod(shape) for shape in shapes])[:-1])
            return [{"OUTPUT0": part.reshape(shape)} for part, shape in zip(parts, shapes)]
        if "INPUT_STATE" in batch:
            state = batch["INPUT_STATE"] + batch["INPUT0"]
            return {"OUTPUT0": batch["INPUT0"], "OUTPUT_STATE": state}
        return {"OUTPUT0": batch["INPUT0"]}

    async def send(handle, name):
        arrival = arrivals[name]
        options = {
            k: arrival[k] for k in ("priority", "sequence_id", "start", "end") if k in arrival
        }
        if "timeout_us" in arrival:
            options["queue_timeout"] = arrival["timeout_us"] / 1e6
        try:
            response = await handle.infer(inputs[name], request_id=name, **options)
        finally:
            order.append(name)
        assert list(response) == ["OUTPUT0"]
        np.testing.assert_array_equal(response["OUTPUT0"], inputs[name]["INPUT0"])

    async with serving(model, config) as (_, handle):
        ended = await asyncio.gather(
            *(at(a["at_ms"], send, handle, n) for n, a in arrivals.items())
        )
    results = {
        name: (ms, "ok" if error is None else OUTCOMES[type(error)])
        for name, (ms, error) in zip(arrivals, ended)
    }
    return batches, results, order


@pytest.mark.looptime
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_batches_and_outcomes_are_tritons(file, tmp_path):
    scenario = json.loads(file.read_text())
    batches, results, order = await replay(scenario, tmp_path)
    if "accident" in scenario:
        made = [(b["at_ms"], "".join(name or "-" for name in b["requests"])) for b in batches]
        failed = {name: result for name, result in results.items() if result[1] != "ok"}
        assert (made, failed) == INSTEAD[file.stem]
        return
    assert len(batches) == len(scenario["batches"])
    for made, recorded in zip(batches, scenario["batches"]):
        for key in "at_ms", "instance", "requests":
            assert made[key] == recorded[key]
        for name, values in recorded.get("tensors", {}).items():
            tensor, expected = made["tensors"][name], np.array(values, object)
            assert tensor.shape == expected.shape, name
            for got, want in zip(tensor.flat, expected.flat):
                assert want is None or got == (want.encode() if isinstance(want, str) else want)
    for name, (ms, outcome) in results.items():
        assert outcome == scenario["outcomes"][name]
        recorded_ms = scenario["finished_ms"][name]
        assert ms <= recorded_ms if outcome == "timeout" else ms == recorded_ms
    assert order == scenario.get("order", order)


def test_every_recording_is_present():
    assert len(FILES) == 92
    assert INSTEAD.keys() == {f.stem for f in FILES if "accident" in json.loads(f.read_text())}

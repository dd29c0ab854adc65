"""An instance on a GPU, in a worker process that loads a stand-in driver of its own."""

import os

import numpy as np
import pytest
from foreign import ForeignFramework, increment
from standin import StandIn

import greenroom as gr
from greenroom_actors.collector.gpu import collector as device
from serving import outcomes, serve, together

pytest.importorskip("cloudpickle")


def in_worker(where):
    return [gr.InstanceGroup(device=where, placement=gr.WorkerProcess())]


class AddOne(gr.Model):
    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):  # In the worker, before it looks for its GPU.
        self.standin = StandIn(state["folder"])
        device.framework = ForeignFramework()

    def execute(self, batch):
        x = batch["x"]
        assert x.stream.device.index == 1 and not self.standin.problems()
        if batch.requests[0].id == "crash":
            self.standin.crash(x.stream.handle)
        return {"y": increment(x), "pid": np.full((batch.size, 1), os.getpid())}


async def test_a_worker_computes_on_its_gpu_and_is_replaced_when_that_is_lost(standin):
    model, rows = AddOne(standin._folder), [np.full((1, 500), n, np.uint8) for n in range(4)]
    options = {"instance_group": in_worker("cuda:1"), "isolate_failures": False}
    async with serve(model, **together(2), **options) as handle:
        before = await outcomes(handle, rows)
        with pytest.raises(gr.ModelError, match="lost its worker: cuda:1 was lost"):
            await handle.infer({"x": np.zeros((2, 500), np.uint8)}, request_id="crash")
        after = await outcomes(handle, rows)
    for row, first, second in zip(rows, before, after):
        assert np.array_equal(first["y"], row + 1) and np.array_equal(second["y"], row + 1)
        assert first["pid"] != second["pid"]
    with pytest.raises(gr.ConfigError, match="asks for 'cuda:7'"):
        async with serve(model, instance_group=in_worker("cuda:7")):
            pass

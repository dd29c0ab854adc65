"""Instances on a real Ray cluster of two nodes. test_ray.py runs this, with no outside network."""

import asyncio
import os
from dataclasses import replace

import local_ray
import numpy as np
import psutil
import pytest

import greenroom as gr
from cluster.contract import TOTAL, Contract, placed, results, send, stateful
from cluster.worker_models import WAIT, Adder, Doubler, eventually, pid_of
from support import rows, serving

FAR_NODE = {"num_cpus": 2, "num_gpus": 1, "resources": {"far": 100}}  # Ray takes the GPU on trust.
NEAR = gr.RayActor(num_cpus=0, resources={"near": 1}, start_timeout=300)
FAR = gr.RayActor(num_cpus=0, resources={"far": 1}, start_timeout=300)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_ray.cluster(num_cpus=1, resources={"near": 100}) as started:
        started.add_node(**FAR_NODE)
        yield started


def states(engine, name):
    return [instance.state for instance in engine.stats().models[name].instances]


def test_the_cluster_has_only_loopback_and_no_server_that_reports():
    import ray

    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    programs = [os.path.basename(word) for command in commands for word in command]
    assert "raylet" in programs and "dashboard.py" not in programs


class TestRay(Contract):
    @pytest.fixture
    def placement(self):
        return FAR


async def test_an_instance_holds_its_resources_and_several_batches(notes):
    import ray

    class OnGpu(Doubler):
        def load(self, instance):
            self.notes.write("visible", os.environ["CUDA_VISIBLE_DEVICES"])

    whole_node = gr.RayActor(num_cpus=2, num_gpus=1, batches_in_flight=3, start_timeout=300)
    async with serving(OnGpu(notes), placed(whole_node, max_batch_size=1)) as (engine, model):
        assert notes.read("visible") == ["0"]
        await eventually(lambda: ray.available_resources().get("CPU") == 1)
        calls = send(model, WAIT, 1, 2, 3, 4)
        await notes.lines("waiting")
        assert engine.stats().models["m"].running == 3
        notes.write("go")
        assert await results(calls) == [2 * WAIT, 2, 4, 6, 8]
        group = gr.InstanceGroup(device="cuda", placement=gr.RayActor(start_timeout=0.3))
        with pytest.raises(gr.Unavailable, match=r"needs \{'CPU': 1.0, 'GPU': 1.0\}.*'GPU': 0.0"):
            await engine.load("second", dict.copy, gr.ModelConfig(instance_group=[group]))
    await eventually(lambda: ray.available_resources().get("GPU") == 1)


async def test_when_a_node_dies_its_work_moves_and_a_new_node_takes_its_instances(cluster, notes):
    groups = [gr.InstanceGroup(placement=FAR), gr.InstanceGroup(placement=NEAR)]
    plain = replace(placed(FAR), instance_group=groups)
    sequences = replace(stateful(FAR, state=[TOTAL]), instance_group=groups)
    async with gr.Engine() as engine:
        doubler, adder = await asyncio.gather(
            engine.load("doubler", Doubler(notes), plain),
            engine.load("adder", Adder(notes, "implicit"), sequences),
        )
        async with adder.sequence() as busy, adder.sequence() as safe, adder.sequence() as idle:
            far, near, also_far = [pid_of(await s.infer(rows(10))) for s in (busy, safe, idle)]
            assert far == also_far != near
            calls = send(doubler, WAIT, *range(40)) + send(busy, WAIT)
            await notes.lines("waiting", 2)
            (node,) = cluster.worker_nodes
            await asyncio.to_thread(cluster.remove_node, node, allow_graceful=False)
            await eventually(lambda: states(engine, "doubler")[0] == "loading")
            await eventually(lambda: states(engine, "adder")[0] == "loading")
            notes.write("go")
            assert await results(calls) == [2 * WAIT, *range(0, 80, 2), 15]
            moved = await idle.infer(rows(1))
            assert np.array_equal(moved["y"], [[11]]) and pid_of(moved) == near
        cluster.add_node(**FAR_NODE)
        await eventually(
            lambda: states(engine, "doubler") == states(engine, "adder") == ["idle"] * 2
        )
        assert pid_of(await doubler.infer(rows(1))) in map(int, notes.read("loaded")[4:])


async def test_each_replica_of_the_serve_example_batches_its_own_requests(capsys):
    import ray_serve
    from ray import serve

    await ray_serve.main()
    assert "200 answers from" in capsys.readouterr().out
    handle, batching = serve.get_app_handle("default"), set()
    async with asyncio.timeout(150):
        while len(batching) < 2:  # On a busy machine, Serve may send a whole burst to one replica.
            answers = await asyncio.gather(*(handle.remote([0, 0, 2, 0]) for _ in range(50)))
            assert [vector for vector, _, _ in answers] == [[0, 0, 1, 0]] * 50
            batching |= {pid for _, size, pid in answers if size > 1}


async def test_leaving_the_cluster_fails_requests_and_starts_no_other(notes):  # It must be last.
    import ray

    async with serving(Doubler(notes), placed(NEAR)) as (_, model):
        assert await results(send(model, 1)) == [2]
        ray.shutdown()
        with pytest.raises(gr.Unavailable, match="needs a cluster"):
            await model.infer(rows(1))
    assert not ray.is_initialized()

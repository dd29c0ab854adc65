"""Real PyTorch models and tensors on a real GPU, end to end."""

import asyncio
import copy

import numpy as np
import pytest

import greenroom as gr
from serving import GPU, outcomes, serve, together

pytestmark = pytest.mark.real_gpu

SLOW_CYCLES = 20_000_000  # Long enough that whoever skips a wait reads too early.


@pytest.fixture
def torch(seed):
    import torch

    torch.manual_seed(seed)
    return torch


@pytest.mark.parametrize("caller", ["numpy", "cpu", "pinned", "cuda"])
async def test_a_small_network_matches_its_cpu_twin(torch, caller):
    nn = torch.nn
    network = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8)).eval()
    inputs = [torch.randn(1 + index % 2, 64) for index in range(100)]
    with torch.no_grad():
        expected = [network(x) for x in inputs]
    place = {
        "numpy": torch.Tensor.numpy,
        "cpu": torch.Tensor.clone,
        "pinned": torch.Tensor.pin_memory,
        "cuda": torch.Tensor.cuda,
    }[caller]
    config = gr.ModelConfig(
        max_batch_size=32,
        inputs=[gr.Input("x", "FP32", [64])],
        outputs=[gr.Output("y", "FP32", [8])],
        instance_group=[gr.InstanceGroup(count=2, device="cuda")],
    )
    async with gr.Engine() as engine:
        model = await engine.load("network", gr.TorchModel(copy.deepcopy(network)), config)
        responses = await asyncio.gather(*(model.infer({"x": place(x)}) for x in inputs))
    for response, want in zip(responses, expected):
        y = response["y"]
        assert isinstance(y, np.ndarray) if caller == "numpy" else y.is_cuda == (caller == "cuda")
        torch.testing.assert_close(torch.as_tensor(y).cpu(), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("on_loop", [False, True])
async def test_slow_producers_and_slow_models_are_waited_for(torch, on_loop):
    def double(batch):
        torch.cuda._sleep(SLOW_CYCLES)
        return {"y": batch["x"] * 2}

    async def double_on_the_loop(batch):
        return double(batch)

    async def call(model, number):
        x = torch.zeros(1, 1000, dtype=torch.bfloat16, device="cuda")
        torch.cuda._sleep(SLOW_CYCLES)
        return await model.infer({"x": x.add_(number)})

    async with serve(double_on_the_loop if on_loop else double) as model:
        responses = await asyncio.gather(*(call(model, number) for number in range(24)))
    assert [r["y"].float().unique().item() for r in responses] == list(range(0, 48, 2))


async def test_padded_and_transposed_tensors(torch):
    tensors = {
        "inputs": [gr.Input("x", "INT64", [3, -1], pad_value=1)],
        "outputs": [gr.Output("y", "INT64", [3, -1])],
    }
    given = [torch.randint(99, (1, n, 3), device="cuda").transpose(1, 2) for n in (9, 8, 7, 9)]
    async with serve(lambda batch: {"y": batch["x"] + 1}, **together(4), **tensors) as model:
        responses = await outcomes(model, given)
    assert all(torch.equal(response["y"], x + 1) for response, x in zip(responses, given))


async def test_a_model_with_its_own_buffer_and_event(torch):
    class Static(gr.Model):
        def load(self, instance):
            self.buffer = torch.empty(8, 4, device=instance.device)
            self.free = torch.cuda.Event()

        def destination(self, name, shape, dtype):
            return self.buffer[: shape[0]], self.free

        def execute(self, batch):
            y = self.buffer[: batch.size] + 1
            self.free.record()
            return {"y": y}

    async with serve(Static(), instance_group=GPU) as model:
        responses = await outcomes(model, [np.full((1, 4), n, np.float32) for n in range(50)])
    assert [response["y"][0, 0] for response in responses] == list(range(1, 51))

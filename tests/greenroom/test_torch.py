"""gr.TorchModel, on small modules."""

import asyncio
import sys
from collections import namedtuple
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import greenroom as gr

Pair = namedtuple("Pair", "low high")


@dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Subtract(nn.Module):
    def forward(self, a, b):
        return a - b


def module_of(forward):
    module = nn.Module()
    module.forward = forward
    return module


@pytest.fixture
async def engine():
    async with gr.Engine() as engine:
        yield engine


def row(*values):
    return np.array([values], np.float32)


def specs(kind, *names):
    return [kind(name, "FP32", [1]) for name in names]


async def test_a_module_is_batched_in_eval_and_inference_mode_with_no_config(engine):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.9))
    modes = []
    module.register_forward_hook(lambda *_: modes.append(torch.is_inference_mode_enabled()))
    model = await engine.load("m", gr.TorchModel(module))
    xs = torch.randn(6, 1, 3)
    responses = await asyncio.gather(*(model.infer({"x": x}) for x in xs))
    assert all(modes) and not module.training
    modes.clear()  # The first batch also checked the batch axis.
    await asyncio.gather(*(model.infer({"x": x}) for x in xs))
    assert modes == [True]
    for x, response in zip(xs, responses):
        torch.testing.assert_close(response["output"], module(x))
        response["output"].add_(1)  # Raises for an inference tensor.


@pytest.mark.parametrize(
    ("returns", "listed", "expected"),
    [
        (lambda x: x, [], {"output": 1}),
        (lambda x: x, ["y"], {"y": 1}),
        (lambda x: (x, -x), [], {"output_0": 1, "output_1": -1}),
        (lambda x: [x, -x], ["p", "q"], {"p": 1, "q": -1}),
        (lambda x: (x, -x), ["OUTPUT__1"], {"OUTPUT__1": -1}),
        (lambda x: (x, -x), ["output_1"], {"output_1": -1}),
        (lambda x: (x, (-x, 2 * x)), [], {"output_0": 1, "output_1.0": -1, "output_1.1": 2}),
        (lambda x: {"a": x, "b": {"c": -x}, "note": 3}, [], {"a": 1, "b.c": -1}),
        (lambda x: {"a": x, "b": -x}, ["b"], {"b": -1}),
        (lambda x: Pair(-x, x), [], {"low": -1, "high": 1}),
        (lambda x: Pair(-x, x), ["p", "q"], {"p": -1, "q": 1}),
        (lambda x: Scores(-x), [], {"logits": -1}),
        (lambda x: torch.topk(x, 1), [], {"values": 1, "indices": 0}),
        (lambda x: ["cat"], [], {"output": b"cat"}),
    ],
)
async def test_outputs_are_named(engine, returns, listed, expected):
    config = gr.ModelConfig(max_batch_size=2, outputs=specs(gr.Output, *listed))
    model = await engine.load("m", gr.TorchModel(module_of(returns)), config)
    response = await model.infer({"x": row(1)})
    assert {name: array.item() for name, array in response.items()} == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "names", "listed"),
    [
        (Subtract, ("a", "b"), False),
        (Subtract, ("p", "q"), True),
        (Subtract, ("p", "b"), False),
        (Subtract, ("INPUT__0", "INPUT__1"), False),
        (lambda: module_of(lambda a, b, /: a - b), ("a", "b"), False),
        (lambda: module_of(lambda a, skipped=None, *, b: a - b), ("a", "b"), False),
        (lambda: module_of(lambda **given: given["p"] - given["q"]), ("p", "q"), True),
        (lambda: module_of(lambda *given: given[0] - given[1]), ("p", "q"), True),
        (lambda: torch.jit.script(Subtract()), ("a", "b"), False),
        (lambda: torch.jit.trace(Subtract(), (torch.ones(1), torch.ones(1))), ("p", "q"), True),
    ],
)
async def test_inputs_reach_the_right_parameters(engine, make, names, listed):
    config = gr.ModelConfig(max_batch_size=2, inputs=specs(gr.Input, *names) if listed else ())
    model = await engine.load("m", gr.TorchModel(make()), config)
    assert (await model.infer({names[1]: row(1), names[0]: row(5)}))["output"].item() == 4


async def test_an_exported_module_runs(engine):
    linear, rows = nn.Linear(1, 2), torch.export.Dim("rows")
    program = torch.export.export(linear, (torch.ones(3, 1),), dynamic_shapes=[{0: rows}])
    model = await engine.load("m", gr.TorchModel(program.module()))
    x = torch.randn(2, 1)
    torch.testing.assert_close((await model.infer({"x": x}))["output"], linear(x))


async def test_inputs_in_no_known_order_are_refused(engine):
    model = await engine.load("m", gr.TorchModel(Subtract()))
    for inputs in {"p": row(1), "q": row(2)}, {"a": row(1)}:
        with pytest.raises(gr.InvalidRequest, match=r"do not fit forward\(a, b\)"):
            await model.infer(inputs)
    config = gr.ModelConfig(inputs=specs(gr.Input, "p", "q", "r"))
    with pytest.raises(gr.ConfigError, match=r"do not fit forward\(a, b\)"):
        await engine.load("n", gr.TorchModel(Subtract()), config)


async def test_a_layer_that_takes_time_first_is_not_batched_unasked(engine):
    time_first = await engine.load("a", gr.TorchModel(nn.LSTM(2, 2)))
    batch_first = await engine.load("b", gr.TorchModel(nn.GRU(2, 2, batch_first=True)))
    assert (time_first.config.max_batch_size, batch_first.config.max_batch_size) == (0, 32)


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (lambda x: x.softmax(0), torch.float32),
        (lambda x: x - x.mean(), torch.float32),
        (lambda x: x.cumsum(0), torch.bfloat16),
        (lambda x: x - x.max(), torch.int64),
        (lambda x: x.sum(0), torch.float32),
        (lambda x, buffer=torch.zeros(64, 3): torch.cumsum(x, 0, out=buffer[: len(x)]), None),  # noqa: B008
    ],
)
async def test_a_module_that_mixes_rows_gives_each_caller_its_own_answer(engine, forward, dtype):
    model = await engine.load("m", gr.TorchModel(module_of(forward)))
    await model.infer({"x": torch.zeros(2, 3, dtype=dtype)})  # This one can show nothing.
    xs = [torch.arange(6, dtype=dtype or torch.float32).reshape(2, 3) * n for n in range(1, 5)]
    for _ in range(2):
        responses = await asyncio.gather(*(model.infer({"x": x}) for x in xs))
        for x, response in zip(xs, responses):
            torch.testing.assert_close(response["output"], forward(x))


async def test_the_batch_axis_is_checked_for_each_rank_and_not_by_a_bad_request(engine):
    linear, sizes = nn.Linear(3, 3), []
    module = module_of(lambda x: sizes.append(len(x)) or linear(x).softmax(-1))
    model = await engine.load("m", gr.TorchModel(module))
    with pytest.raises(gr.ModelError):
        await model.infer({"x": torch.ones(1, 7)})
    for xs in torch.randn(4, 3), torch.randn(4, 1, 3):
        responses = await asyncio.gather(*(model.infer({"x": x}) for x in xs))
        for x, response in zip(xs, responses):
            torch.testing.assert_close(response["output"], linear(x).softmax(-1))
    assert sizes[-1] == 4


@pytest.mark.parametrize("sent", [[], ["attention_mask"], ["attention_mask", "token_type_ids"]])
async def test_padding_does_not_shift_a_transformers_answers(engine, sent):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    bert = BertModel(BertConfig(vocab_size=20, num_hidden_layers=1, initializer_range=1.0, **sizes))
    config = gr.ModelConfig(
        max_batch_size=4,
        inputs=[gr.Input("input_ids", "INT64", [-1], pad_value=0)],
        dynamic_batching=gr.DynamicBatching(max_padding=1),
    )
    model = await engine.load("m", gr.TorchModel(bert), config)
    ids = [torch.randint(1, 20, (1, length)) for length in (2, 7, 4)]
    requests = [{"input_ids": i, **{name: torch.ones_like(i) for name in sent}} for i in ids]
    for request, response in zip(requests, await asyncio.gather(*map(model.infer, requests))):
        torch.testing.assert_close(dict(response), dict(bert(**request)), atol=1e-4, rtol=1e-4)
    assert engine.stats().models["m"].batch_sizes == {3: 1}


async def test_bf16_crosses_from_numpy_and_from_torch(engine):
    model = await engine.load("m", gr.TorchModel(nn.ReLU()))
    array = (await model.infer({"x": np.array([[-1, 1.5]], ml_dtypes.bfloat16)}))["output"]
    assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, [[0, 1.5]])
    tensor = (await model.infer({"x": torch.tensor([[-1, 1.5]]).bfloat16()}))["output"]
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [[0, 1.5]])


async def test_scalars_and_strings_are_passed(engine):
    module = module_of(lambda text, times: times * len(text[0]))
    model = await engine.load("m", gr.TorchModel(module), gr.ModelConfig())
    response = await model.infer({"text": np.array(["abc"]), "times": np.float32(2)})
    assert (response["output"].shape, response["output"].item()) == ((), 6)


@pytest.mark.filterwarnings("error")
async def test_a_module_that_writes_in_place_leaves_the_callers_array_alone(engine):
    model = await engine.load("m", gr.TorchModel(nn.ReLU(inplace=True)))
    x = row(-1, 2)
    assert ((await model.infer({"x": x}))["output"].tolist(), x.tolist()) == ([[0, 2]], [[-1, 2]])


async def test_padding_is_trimmed_when_the_config_gives_only_a_pad_value(engine):
    module = module_of(lambda x: {"each": 2 * x, "total": x.sum(1, keepdim=True)})
    config = gr.ModelConfig(
        max_batch_size=4,
        inputs=[gr.Input("x", "FP32", [-1], pad_value=0)],
        dynamic_batching=gr.DynamicBatching(max_padding=1),
    )
    model = await engine.load("m", gr.TorchModel(module), config)
    assert [(s.name, list(s.dims)) for s in model.config.outputs] == [
        ("each", [-1]),
        ("total", [1]),
    ]
    short, long = await asyncio.gather(model.infer({"x": row(1)}), model.infer({"x": row(2, 3)}))
    assert (short["each"].tolist(), long["each"].tolist()) == ([[2]], [[4, 6]])
    assert (short["total"].item(), long["total"].item()) == (1, 5)
    assert engine.stats().models["m"].batch_sizes == {2: 1}
    with pytest.raises(gr.ConfigError, match=r"trial run.*List the outputs"):
        await engine.load("n", gr.TorchModel(nn.Linear(3, 1)), config)


@pytest.mark.parametrize("outputs", [[], [gr.Output("output", "FP32", [4])]])
async def test_a_last_step_with_no_rows_gives_outputs_with_no_rows(engine, outputs):
    adapter = gr.TorchModel(module_of(lambda x: x.view(len(x), -1)))
    sequences = gr.SequenceBatching()
    config = gr.ModelConfig(max_batch_size=2, outputs=outputs, sequence_batching=sequences)
    async with (await engine.load("m", adapter, config)).sequence() as sequence:
        await sequence.infer({"x": np.ones((1, 2, 2), np.float32)})
        assert (await sequence.end())["output"].shape == (0, 4)


def test_another_device_gets_a_copy_and_torch_tensors_as_they_are():
    module = nn.Linear(2, 3)
    adapter = gr.TorchModel(module)
    adapter.load(gr.InstanceInfo(0, "meta", adapter.configure(gr.ModelConfig(max_batch_size=1))))
    batch = type("OneRow", (dict,), {"size": 1})(x=torch.ones(1, 2, device="meta"))
    output = adapter.execute(batch)["output"]
    assert (output.device.type, output.shape, module.weight.device.type) == ("meta", (1, 3), "cpu")


async def test_mistakes_are_named(engine, monkeypatch):
    model = await engine.load("m", gr.TorchModel(module_of(lambda x: 3)))
    with pytest.raises(gr.ModelError, match="int with no tensor in it"):
        await model.infer({"x": row(1)})
    with pytest.raises(gr.ConfigError, match=r"torch\.nn\.Module object, not a str"):
        gr.TorchModel("model.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="'torch' extra"):
        gr.TorchModel(Subtract())

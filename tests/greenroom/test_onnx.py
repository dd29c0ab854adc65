"""gr.OnnxModel, on small graphs built here."""

import asyncio
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import greenroom as gr
from greenroom_actors.config import InitialState, SequenceBatching, State

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
node, tensor = helper.make_node, helper.make_tensor_value_info


@pytest.fixture
async def engine():
    async with gr.Engine() as engine:
        yield engine


@pytest.fixture
def build(tmp_path):
    def build(nodes, inputs, outputs, **constants):
        values = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
        graph = helper.make_graph(nodes, "test", inputs, outputs, values)
        opsets = [helper.make_opsetid("", 20)]
        save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx")
        return gr.OnnxModel(tmp_path / "m.onnx", threads=1)

    return build


@pytest.fixture
def scale(build):
    def scale(shape, factor=2):
        ports = [tensor("x", FLOAT, shape)], [tensor("y", FLOAT, shape)]
        return build([node("Mul", ["x", "k"], ["y"])], *ports, k=np.float32(factor))

    return scale


def floats(*rows):
    return np.array(rows, np.float32)


async def together(model, requests):
    return await asyncio.gather(*map(model.infer, requests), return_exceptions=True)


def batch_sizes(engine):
    return engine.stats().models["m"].batch_sizes


async def test_a_symbolic_first_dimension_is_batched_with_no_config(engine, scale):
    model = await engine.load("m", scale(["n", 2]))
    assert (model.config.max_batch_size, model.config.read_only) == (32, True)
    assert list(model.config.inputs) == [gr.Input("x", "FP32", [2])]
    assert list(model.config.outputs) == [gr.Output("y", "FP32", [2])]
    responses = await together(model, [{"x": floats([i, 1])} for i in range(5)])
    assert [r["y"].tolist() for r in responses] == [[[2 * i, 2]] for i in range(5)]
    assert batch_sizes(engine) == {5: 1}
    with pytest.raises(gr.InvalidRequest, match="must be FP32"):
        await model.infer({"x": np.ones((1, 2))})


@pytest.mark.parametrize("shape", [[1, 2], ["n", "n"], []])
async def test_a_graph_with_no_batch_axis_runs_requests_singly(engine, scale, shape):
    model = await engine.load("m", scale(shape))
    x = np.ones([2 if size == "n" else size for size in shape], np.float32)
    for response in await together(model, [{"x": x}] * 2):
        np.testing.assert_array_equal(response["y"], 2 * x, strict=True)
    assert (model.config.max_batch_size, batch_sizes(engine)) == (0, {1: 2})


async def test_an_output_with_its_own_first_dimension_prevents_batching(engine, build):
    ports = [tensor("x", FLOAT, ["n"])], [tensor("y", FLOAT, ["found"])]
    model = await engine.load("m", build([node("Unique", ["x"], ["y"])], *ports))
    assert (await model.infer({"x": floats(3, 1, 3)}))["y"].tolist() == [1, 3]


async def test_first_dimensions_need_not_share_a_name_unless_rows_are_filtered(engine, build):
    ports = [tensor("x", FLOAT, ["rows_in"])], [tensor("y", FLOAT, ["rows_out"])]
    model = await engine.load("m", build([node("Relu", ["x"], ["y"])], *ports))
    assert model.config.max_batch_size == 32
    keep = [
        node("Greater", ["x", "zero"], ["positive"]),
        node("Compress", ["x", "positive"], ["y"]),
    ]
    model = await engine.load("m", build(keep, *ports, zero=np.float32(0)))
    assert (await model.infer({"x": floats(3, -1, 2)}))["y"].tolist() == [3, 2]


MIXERS = {
    "softmax": [node("Softmax", ["x"], ["y"], axis=0)],
    "running sum": [node("CumSum", ["x", "zero"], ["y"])],
    "centred": [node("ReduceMean", ["x"], ["mean"]), node("Sub", ["x", "mean"], ["y"])],
    "scaled": [node("ReduceMax", ["x"], ["top"]), node("Div", ["x", "top"], ["y"])],
}


@pytest.mark.parametrize("mixer", MIXERS)
async def test_a_first_axis_that_mixes_rows_is_not_batched(engine, build, mixer, caplog):
    ports = [[tensor(name, FLOAT, ["tokens", "width"])] for name in "xy"]
    model = await engine.load("m", build(MIXERS[mixer], *ports, zero=0))
    requests = [{"x": floats([i + 1], [3 * i + 2])} for i in range(4)]
    alone = [(await model.infer(request))["y"].tolist() for request in requests]
    assert [r["y"].tolist() for r in await together(model, requests)] == alone
    assert model.config.max_batch_size == 0 and "depend on the other rows" in caplog.text


async def test_whole_numbers_that_mix_are_noticed_too(engine, build):
    ports = [[tensor(name, INT64, ["tokens"])] for name in "xy"]
    nodes = [node("ReduceMax", ["x"], ["top"]), node("Sub", ["x", "top"], ["y"])]
    assert (await engine.load("m", build(nodes, *ports))).config.max_batch_size == 0


async def test_the_check_finds_sizes_and_values_that_the_graph_takes(engine, build, capfd):
    inputs = [tensor("x", FLOAT, ["n", "num_channels", "samples"]), tensor("k", INT64, ["n"])]
    nodes = [node("Conv", ["x", "w"], ["y"]), node("Div", ["k", "k"], ["z"])]
    outputs = [tensor("y", FLOAT, ["n", 1, "frames"]), tensor("z", INT64, ["n"])]
    adapter = build(nodes, inputs, outputs, w=np.ones((1, 3, 400), np.float32))
    assert (await engine.load("m", adapter)).config.max_batch_size == 32
    assert capfd.readouterr().err == ""


async def test_a_graph_that_cannot_be_checked_runs_requests_singly(engine, build, caplog):
    ports = [tensor("x", FLOAT, ["n", "width"])], [tensor("y", FLOAT, ["n", 1])]
    adapter = build([node("MatMul", ["x", "w"], ["y"])], *ports, w=np.ones((5, 1), np.float32))
    model = await engine.load("m", adapter)
    assert (await model.infer({"x": np.ones((2, 5), np.float32)}))["y"].tolist() == [[5], [5]]
    assert model.config.max_batch_size == 0 and "made-up inputs" in caplog.text


async def test_a_config_chooses_whether_to_batch(engine, scale):
    singly = await engine.load("a", scale(["n", 2]), gr.ModelConfig())
    assert (singly.config.max_batch_size, list(singly.config.inputs[0].dims)) == (0, [-1, 2])
    config = gr.ModelConfig(dynamic_batching=gr.DynamicBatching(max_queue_delay=0.001))
    assert (await engine.load("b", scale(["n", 2]), config)).config.max_batch_size == 32


async def test_a_fixed_batch_dimension_is_filled_up(engine, scale):
    model = await engine.load("m", scale([4, 1]), gr.ModelConfig(max_batch_size=4))
    responses = await together(model, [{"x": floats([i])} for i in range(7)])
    assert [r["y"].tolist() for r in responses] == [[[2 * i]] for i in range(7)]
    assert batch_sizes(engine) == {3: 1, 4: 1}
    with pytest.raises(gr.ConfigError, match=r"max_batch_size is 8.* at 4.*dynamic batch axis"):
        await engine.load("n", scale([4, 1]), gr.ModelConfig(max_batch_size=8))


async def test_requests_share_a_batch_only_if_their_scalars_agree(engine, build):
    inputs = [tensor("x", FLOAT, ["n", 1]), tensor("k", FLOAT, [])]
    adapter = build([node("Mul", ["x", "k"], ["y"])], inputs, [tensor("y", FLOAT, ["n", 1])])
    model = await engine.load("m", adapter)
    requests = [{"x": floats([i]), "k": np.float32(k)} for i, k in enumerate([2, 2, 2, 5])]
    assert [r["y"].item() for r in await together(model, requests)] == [0, 2, 4, 15]
    assert batch_sizes(engine) == {1: 1, 3: 1}


async def test_a_pad_value_alone_is_enough_config(engine, build):
    shape = ["n", "length"]
    inputs = [tensor("ids", INT64, shape), tensor("attention_mask", INT64, shape)]
    nodes = [
        node("Mul", ["ids", "attention_mask"], ["kept"]),
        node("ReduceSum", ["kept", "axes"], ["total"]),
    ]
    outputs = [tensor("kept", INT64, shape), tensor("total", INT64, ["n", 1])]
    config = gr.ModelConfig(
        max_batch_size=4,
        inputs=[gr.Input("ids", "INT64", [-1], pad_value=99)],
        dynamic_batching=gr.DynamicBatching(max_padding=1),
    )
    model = await engine.load("m", build(nodes, inputs, outputs, axes=[1]), config)
    ids = [np.array([row]) for row in ([1], [2, 3, 4], [5, 6])]
    responses = await together(model, [{"ids": i, "attention_mask": np.ones_like(i)} for i in ids])
    assert [r["kept"].tolist() for r in responses] == [i.tolist() for i in ids]
    assert [r["total"].item() for r in responses] == [1, 9, 11]
    assert batch_sizes(engine) == {3: 1}
    with pytest.raises(gr.ConfigError, match="list the outputs too"):
        await engine.load("plain", lambda batch: batch, config)


async def test_strings_cross_as_utf8_and_a_bad_one_fails_alone(engine, build):
    ports = [[tensor(name, TensorProto.STRING, ["n"])] for name in "xy"]
    model = await engine.load("m", build([node("StringConcat", ["x", "x"], ["y"])], *ports))
    texts = ["né", b"\xff", b"ab"]
    first, bad, last = await together(model, [{"x": np.array([t], object)} for t in texts])
    assert (first["y"].tolist(), last["y"].tolist()) == (["néné".encode()], [b"abab"])
    assert isinstance(bad, gr.InvalidRequest) and "UTF-8" in str(bad)


async def test_bf16_goes_in_and_out(engine, build):
    bf16 = TensorProto.BFLOAT16
    nodes = [
        node("Cast", ["x"], ["wide"], to=FLOAT),
        node("Add", ["wide", "b"], ["sum"]),
        node("Cast", ["sum"], ["y"], to=bf16),
    ]
    inputs = [tensor("x", bf16, ["n", 2]), tensor("b", FLOAT, ["n", 2])]
    adapter = build(nodes, inputs, [tensor("y", bf16, ["n", 2]), tensor("sum", FLOAT, ["n", 2])])
    request = {"x": np.array([[1.5, -2]], ml_dtypes.bfloat16), "b": floats([1, 1])}
    response = await (await engine.load("m", adapter)).infer(request)
    assert response["y"].dtype == ml_dtypes.bfloat16
    assert response["y"].tolist() == response["sum"].tolist() == [[2.5, -1]]
    config = gr.ModelConfig(max_batch_size=2, outputs=[gr.Output("sum", "FP32", [2])])
    response = await (await engine.load("m", adapter, config)).infer(request)
    assert {name: array.tolist() for name, array in response.items()} == {"sum": [[2.5, -1]]}


async def test_an_output_that_is_no_tensor_is_left_out(engine, build):
    nodes = [node("Neg", ["x"], ["y"]), node("SequenceConstruct", ["x"], ["list"])]
    sequence = helper.make_tensor_sequence_value_info("list", FLOAT, None)
    inputs = [tensor("x", FLOAT, ["n"])]
    model = await engine.load("m", build(nodes, inputs, [tensor("y", FLOAT, ["n"]), sequence]))
    assert list(await model.infer({"x": floats(1)})) == ["y"]
    with pytest.raises(gr.ConfigError, match="None of the graph's outputs is a tensor"):
        await engine.load("n", build(nodes, inputs, [sequence]))


async def test_implicit_state_is_carried_and_kept_from_callers(engine, build):
    inputs = [tensor("x", FLOAT, ["n", 1]), tensor("before", FLOAT, ["n", 1])]
    outputs = [tensor("y", FLOAT, ["n", 1]), tensor("after", FLOAT, ["n", 1])]
    nodes = [node("Add", ["x", "before"], ["after"]), node("Neg", ["after"], ["y"])]
    state = State("before", "after", "FP32", [1], initial_state=InitialState([1]))
    config = gr.ModelConfig(max_batch_size=4, sequence_batching=SequenceBatching(state=[state]))
    model = await engine.load("m", build(nodes, inputs, outputs), config)
    assert [spec.name for spec in (*model.config.inputs, *model.config.outputs)] == ["x", "y"]
    async with model.sequence() as sequence:
        assert [(await sequence.infer({"x": floats([x])}))["y"].item() for x in (1, 2)] == [-1, -3]
        assert list(await sequence.end()) == ["y"]


async def test_a_last_step_with_no_rows_gives_outputs_with_no_rows(engine, build):
    ports = [tensor("x", FLOAT, ["n", 2, 2])], [tensor("y", FLOAT, ["n", 4])]
    adapter = build([node("Reshape", ["x", "flat"], ["y"])], *ports, flat=[0, -1])
    config = gr.ModelConfig(max_batch_size=4, sequence_batching=SequenceBatching())
    async with (await engine.load("m", adapter, config)).sequence() as sequence:
        await sequence.infer({"x": np.ones((1, 2, 2), np.float32)})
        assert (await sequence.end())["y"].shape == (0, 4)


async def test_an_unbatched_sequence_ends_without_running_the_graph(engine, scale):
    config = gr.ModelConfig(sequence_batching=SequenceBatching())
    async with (await engine.load("m", scale([2]), config)).sequence() as sequence:
        assert (await sequence.infer({"x": floats(1, 2)}))["y"].tolist() == [2, 4]
        assert dict(await sequence.end()) == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": [gr.Input("z", "FP32", [2])]}, r"input 'z'.*inputs are \['x'\]"),
        ({"outputs": [gr.Output("z", "FP32", [2])]}, r"output 'z'.*outputs are \['y'\]"),
        ({"inputs": [gr.Input("x", "INT32", [2])]}, "INT32 in the config, but FP32"),
        ({"inputs": [gr.Input("x", "FP32", [3])]}, r"\[-1, 3\] in the config, but \[-1, 2\]"),
        ({"inputs": [gr.Input("x", "FP32", [-1, 2])]}, "dims leave out the graph's first"),
    ],
)
async def test_a_config_that_contradicts_the_graph_is_refused(engine, scale, fields, message):
    with pytest.raises(gr.ConfigError, match=message):
        await engine.load("m", scale(["n", 2]), gr.ModelConfig(max_batch_size=4, **fields))


async def test_a_reload_reads_the_file_again(engine, scale):
    adapter = scale(["n"], 2)
    config = gr.ModelConfig(max_batch_size=1, instance_group=[gr.InstanceGroup(count=2)])
    model = await engine.load("m", adapter, config)
    assert [r["y"].item() for r in await together(model, [{"x": floats(1)}] * 4)] == [2] * 4
    scale(["n"], 3)
    await engine.load("m", adapter, config)
    assert [r["y"].item() for r in await together(model, [{"x": floats(1)}] * 4)] == [3] * 4


def test_threads_reach_the_runtime_and_only_lone_threads_share_a_session(scale):
    path = scale(["n"]).path
    for threads in 1, 2:
        adapter, sessions = gr.OnnxModel(path, threads=threads), []
        config = adapter.configure(None)
        for index in range(2):
            adapter.load(gr.InstanceInfo(index, "cpu", config))
            sessions.append(adapter._session)
        assert sessions[0].get_session_options().intra_op_num_threads == threads
        assert (sessions[0] is sessions[1]) == (threads == 1)


def test_a_gpu_that_the_runtime_cannot_use_is_an_error(scale):
    adapter = scale(["n"])
    with pytest.raises(gr.ConfigError, match=r"cuda:0.*onnxruntime-gpu"):
        adapter.load(gr.InstanceInfo(0, "cuda:0", adapter.configure(None)))


async def test_bad_files_and_arguments_are_named(engine, tmp_path):
    with pytest.raises(gr.ConfigError, match=r"gone\.onnx does not exist"):
        gr.OnnxModel(tmp_path / "gone.onnx")
    with pytest.raises(gr.ConfigError, match="is a folder"):
        gr.OnnxModel(tmp_path)
    (path := tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(gr.ConfigError, match="threads must be"):
        gr.OnnxModel(path, threads=0)
    with pytest.raises(gr.ConfigError, match=r"cannot load .*text\.onnx"):
        await engine.load("m", gr.OnnxModel(path))


def test_a_missing_runtime_names_the_extra(scale, monkeypatch):
    path = scale(["n"]).path
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="'onnx' extra"):
        gr.OnnxModel(path)


def test_telemetry_is_off_before_the_runtime_is_imported(scale, monkeypatch):
    path = scale(["n"]).path
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = """
import os, sys, greenroom
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(f"set to {os.environ.get('ORT_DISABLE_TELEMETRY')}")
sys.meta_path.insert(0, Watch())
greenroom.OnnxModel(sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.stderr.strip() == "set to 1"

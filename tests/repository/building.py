"""Writes model repositories for tests."""

import textwrap

import numpy as np
from onnx import TensorProto, helper, numpy_helper

X_TO_Y = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""
BATCHED = X_TO_Y + "max_batch_size: 8 dynamic_batching { }\n"
DECOUPLED = "\nmodel_transaction_policy { decoupled: true }\n"

PRELUDE = """\
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

class seen:  # This and `gate` are files, in the folder of the test's `shared`.
    def append(value):
        with open(os.environ["SHARED"] + "/seen", "a") as file:
            file.write(json.dumps(value) + "\\n")

class gate:
    def wait(seconds):
        until, file = time.monotonic() + seconds, os.environ["SHARED"] + "/gate"
        while not os.path.exists(file) and time.monotonic() < until:
            time.sleep(0.002)
        return os.path.exists(file)

def x_of(request, name="x"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def answer(y):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.asarray(y, np.float32))])

class TritonPythonModel:
"""


def python(methods):
    return PRELUDE + textwrap.indent(textwrap.dedent(methods), "    ")


def each(expression):
    """A model.py whose `y` is an expression of `x` and `request`."""
    return python(
        "def execute(self, requests):\n"
        f"    return [answer({expression}) for request in requests for x in [x_of(request)]]"
    )


def scaling_onnx(factor, shape=("n", "width")):
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy"]
    factors = [numpy_helper.from_array(np.array(factor, np.float32), "k")]
    graph = helper.make_graph([helper.make_node("Mul", ["x", "k"], ["y"])], "g", *ports, factors)
    opsets = [helper.make_opsetid("", 20)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def chain(*models):
    """The config of an ensemble that passes `x` through these models in turn."""
    tensors = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    steps = "\n".join(
        f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{a}" }} '
        f'output_map {{ key: "y" value: "{b}" }} }}'
        for model, a, b in zip(models, tensors, tensors[1:])
    )
    return f'platform: "ensemble" max_batch_size: 8 {X_TO_Y} ensemble_scheduling {{\n{steps}\n}}'


def write(root, files):
    for name, contents in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return root


def x(*values):
    return {"x": np.array([values], np.float32)}


async def y_of(model, *values, **options):
    return (await model.infer(x(*values), **options))["y"].ravel().tolist()


async def streamed(model, *values, **options):
    async with model.stream(x(*values), **options) as responses:
        return [response["y"].item() async for response in responses]

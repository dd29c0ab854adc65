"""Triton's own asyncio clients, which have the same methods over HTTP and gRPC."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest
import tritonclient.grpc.aio as grpc_client
import tritonclient.http.aio as http_client
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import greenroom as gr
from serving.live import listening

both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])

TENSORS = {"inputs": [gr.Input("x", "FP32", [1])], "outputs": [gr.Output("y", "FP32", [1])]}
_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Client:
    def __init__(self, library, address):
        self.library = library
        self.address = address
        self.real = library.InferenceServerClient(address)
        self.is_grpc = library is grpc_client

    def inputs(self, arrays, **options):
        made = []
        for name, array in arrays.items():
            made.append(self.library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            made[-1].set_data_from_numpy(array, **options)
        return made

    async def infer(self, name, arrays, outputs=(), **options):
        wanted = [self.library.InferRequestedOutput(output) for output in outputs]
        return await self.real.infer(name, self.inputs(arrays), outputs=wanted or None, **options)

    def send(self, *arguments, **options):
        return asyncio.create_task(self.infer(*arguments, **options))

    async def document(self, method, *arguments):
        options = {"as_json": True} if self.is_grpc else {}
        return await getattr(self.real, method)(*arguments, **options)

    async def refused(self, call, status, words):
        with pytest.raises(InferenceServerException) as raised:
            await call
        expected = f"StatusCode.{_CODES[status]}" if self.is_grpc else str(status)
        assert raised.value.status() == expected, raised.value.message()
        assert words in raised.value.message()
        return raised.value.message()


@asynccontextmanager
async def connected(protocol, engine, **options):
    if protocol == "http":
        async with listening(gr.inference_app(engine, **options)) as address:
            async with (client := Client(http_client, address)).real:
                yield client
    else:
        async with gr.grpc_server(engine, port=0, **options) as server:
            async with (client := Client(grpc_client, f"127.0.0.1:{server.port}")).real:
                yield client


def text(value):
    return np.array([value], object)


def counts(engine, name="m"):
    return engine.stats().models[name]


async def count_down(batch):
    """A decoupled model: x, x - 1, ... 1. It fails at 13, and stalls at 100."""
    for value in range(int(batch["x"].item()), 0, -1):
        if value == 13:
            raise ValueError("unlucky")
        if value == 100:
            await asyncio.Event().wait()
        yield {"y": np.array([value], np.float32)}

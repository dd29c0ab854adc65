"""Short ways to serve one model on a GPU."""

import asyncio
from contextlib import asynccontextmanager

import greenroom as gr

GPU = [gr.InstanceGroup(device="cuda")]


def config(**options):
    return gr.ModelConfig(**{"max_batch_size": 8, "instance_group": GPU} | options)


def together(rows):
    """Options under which a batch leaves only when it has this many rows."""
    return {"max_batch_size": rows, "dynamic_batching": gr.DynamicBatching(max_queue_delay=30)}


@asynccontextmanager
async def serve(model, **options):
    async with gr.Engine() as engine:
        yield await engine.load("model", model, config(**options))


async def outcomes(model, tensors):
    """Sends each as input "x", all at once. Gives a response or an error for each."""
    calls = (model.infer({"x": tensor}) for tensor in tensors)
    return await asyncio.gather(*calls, return_exceptions=True)


async def until(condition):
    while not condition():  # The test's own time limit ends this if it never holds.
        await asyncio.sleep(0.001)

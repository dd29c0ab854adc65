"""Open-loop load on a slow model, below its capacity and at ten times it."""

import asyncio
import json
import random
import tempfile
from contextlib import asynccontextmanager
from time import perf_counter

import grpc
import numpy as np
import psutil
import uvloop
from tritonclient.grpc.service_pb2 import ModelInferRequest

import harness
import serving_servers as servers

ROWS, BATCH_SECONDS, SECONDS = 4, 0.02, 6
CAPACITY = ROWS / BATCH_SECONDS
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 16]}


@asynccontextmanager
async def over_http(port):
    """Gives a call that says whether its request was accepted. It never waits for a connection."""
    body = json.dumps({"inputs": [TENSOR | {"data": [0] * 16}]})
    head = "POST /v2/models/noop/infer HTTP/1.1\r\nhost: localhost\r\n"
    head += f"content-length: {len(body)}\r\n\r\n"
    idle = []

    async def call():
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}{body}".encode())
        reply = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(reply.split(b"content-length: ")[1].split()[0]))
        idle.append((reader, writer))
        return {b"200": True, b"429": False}[reply.split()[1]]

    async def fresh_call():
        while idle and idle[-1][0].at_eof():  # The server has closed it for being idle.
            idle.pop()[1].close()
        return await call()

    yield fresh_call
    for _, writer in idle:
        writer.close()


@asynccontextmanager
async def over_grpc(port):
    request = ModelInferRequest(model_name="noop", inputs=[TENSOR], raw_input_contents=[bytes(64)])
    data, codes = request.SerializeToString(), grpc.StatusCode
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        await channel.channel_ready()

        async def call():
            return {codes.OK: True, codes.RESOURCE_EXHAUSTED: False}[await infer(data).code()]

        yield call


async def offer(call, rate, pid):
    """Poisson arrivals. Each latency counts from when its request was due to be sent."""
    latencies, memory, process = {True: [], False: []}, [], psutil.Process(pid)

    async def one(due):
        accepted = await call()
        latencies[accepted].append((perf_counter() - due) * 1e3)

    arrivals = random.Random(0)
    start = due = perf_counter()
    async with asyncio.TaskGroup() as tasks:
        while (due := due + arrivals.expovariate(rate)) < start + SECONDS:
            while perf_counter() < due:
                await asyncio.sleep(0.001)
            tasks.create_task(one(due))
            if due - start >= len(memory):
                memory.append(process.memory_info().rss / 2**20)
    accepted, refused = latencies[True], latencies[False]
    return [
        (len(accepted) + len(refused)) / SECONDS,
        len(accepted) / (perf_counter() - start),
        *np.percentile(accepted, [50, 99]),
        *(np.percentile(refused, [50, 99]) if refused else ("", "")),
        f"{memory[1]:.1f} to {process.memory_info().rss / 2**20:.1f}",
    ]


async def measure(server):
    rows = []
    for protocol, connect in ("http", over_http), ("grpc", over_grpc):
        for load in 0.8, 10:
            async with connect(server.ports[protocol]) as call:
                rows.append(
                    [f"{protocol}, {load}x", *await offer(call, load * CAPACITY, server.pid)]
                )
    return rows


def run():
    with tempfile.TemporaryDirectory() as repository:
        queue = f"default_queue_policy {{ max_queue_size: {ROWS} }}"
        servers.write_model(repository, "noop", ROWS, BATCH_SECONDS, queue)
        with servers.greenroom(repository) as server:
            rows = uvloop.run(measure(server))
    header = ["", "offered/s", "served/s", "p50 ms", "p99 ms", "refusal p50", "refusal p99"]
    title = f"Overload: batches of {ROWS} take {BATCH_SECONDS * 1e3:g} ms; max_queue_size is {ROWS}"
    harness.print_table(title, [*header, "MiB, 1 s in to the end"], rows)

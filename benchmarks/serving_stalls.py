"""How long one large request keeps the event loop from everything else, on each route.

A task on the server's loop sleeps for a millisecond at a time. The figure is its longest gap while
the request is in hand, so it includes waits for the GIL. Requests are built before the timing.
"""

import asyncio
import gc
import statistics
import tempfile
import time

import grpc
import numpy as np
import transformers
from msgspec.json import encode
from tritonclient.grpc import service_pb2

import greenroom as gr

ROUNDS = 3
MODELS = 300
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PIXELS = 10 * 224 * 224 * 3


async def longest_gap(request):
    """In milliseconds, with the request's outcome."""
    gc.collect()
    task, longest = asyncio.ensure_future(request()), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    return 1000 * longest, task.result()


def http(app, path, document=None):
    """The body arrives in pieces, as it does from a socket."""
    body = encode(document) if document else b""
    method = "POST" if document else "GET"

    async def request():
        offsets, statuses = list(range(0, len(body) + 1, 2**18)), []

        async def receive():
            await asyncio.sleep(0 if offsets else 3600)
            piece = body[(start := offsets.pop(0)) : start + 2**18]
            return {"type": "http.request", "body": piece, "more_body": bool(offsets)}

        async def send(message):
            statuses.append(message.get("status"))

        await app({"type": "http", "method": method, "path": path, "headers": []}, receive, send)
        return statuses[0]

    return request


def rpc(channel, method, message):
    call = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
    data = message.SerializeToString()

    async def request():
        await call(data)
        return "OK"

    return request


def requests(app, channel):
    floats = np.random.default_rng(0).random(PIXELS).round(4).tolist()
    words = [f"word {number}" for number in range(100_000)]

    def infer(datatype, data):
        tensor = {"name": "x", "datatype": datatype, "shape": [len(data)], "data": data}
        return http(app, "/v2/models/echo0/infer", {"inputs": [tensor]})

    def typed(datatype, **contents):
        (values,) = contents.values()
        tensor = {"name": "x", "datatype": datatype, "shape": [len(values)], "contents": contents}
        message = service_pb2.ModelInferRequest(model_name="echo0", inputs=[tensor])
        return rpc(channel, "ModelInfer", message)

    def chat(messages, **fields):
        sent = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}] * messages}
        return http(app, "/v1/chat/completions", sent | {"max_tokens": 1} | fields)

    ids = {"model": "chat", "prompt": [[5] * 64] * 128, "max_tokens": 1}
    return {
        "infer, 1.5 million floats as JSON": infer("FP32", floats),
        "infer, 100,000 strings": infer("BYTES", words),
        "gRPC, 1.5 million typed floats": typed("FP32", fp32_contents=floats),
        "gRPC, 100,000 strings": typed("BYTES", bytes_contents=list(map(str.encode, words))),
        "chat, 16,000 messages": chat(16_000),
        "chat, 20,000 messages and 128 choices": chat(20_000, n=128),
        "chat, 128 choices of 16 messages, 1,000 stop strings": chat(
            16, n=128, seed=1, stop=words[:1000]
        ),
        "chat, 1,000 tokens with 20 alternatives": chat(
            1, n=64, max_tokens=16, ignore_eos=True, logprobs=True, top_logprobs=20
        ),
        "completions, 128 prompts of token ids": http(app, "/v1/completions", ids),
        "embeddings, 2,048 vectors of 1,024 floats": http(
            app, "/v1/embeddings", {"model": "embed", "input": words[:2048]}
        ),
        "TEI's embed, 2,048 texts": http(app, "/embed", {"inputs": words[:2048]}),
        "TEI's embed, 16 texts of 1 MB": http(app, "/embed", {"inputs": ["a b " * 250_000] * 16}),
        "rerank, 2,048 documents": http(
            app, "/v2/rerank", {"query": "a", "documents": words[:2048], "return_documents": True}
        ),
        f"metrics, {MODELS} models": http(app, "/metrics"),
        f"statistics, {MODELS} models": http(app, "/v2/models/stats"),
        f"index, {MODELS} models": http(app, "/v2/repository/index", {"ready": True}),
        f"gRPC statistics, {MODELS} models": rpc(
            channel, "ModelStatistics", service_pb2.ModelStatisticsRequest()
        ),
    }


def tiny_chat_model(folder):
    """A real tokenizer and template, before random weights that take little time."""
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


async def main(folder):
    vector = np.random.default_rng(0).random(1024, np.float32)
    async with gr.Engine() as engine, gr.grpc_server(engine, port=0) as server:
        await engine.load("chat", gr.LLM(tiny_chat_model(folder), threads=1))
        await engine.load("embed", gr.batched(lambda texts: [vector] * len(texts)))
        await engine.load("minilm", gr.Embedder(EMBEDDER, threads=1))
        await engine.load("rerank", gr.Reranker(RERANKER, threads=1))
        for number in range(MODELS):
            await engine.load(f"echo{number}", lambda batch: dict(batch))
        options = [("grpc.max_receive_message_length", -1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}", options) as channel:
            for name, request in requests(gr.inference_app(engine), channel).items():
                gaps, outcomes = zip(*[await longest_gap(request) for _ in range(ROUNDS)])
                spread = f"({min(gaps):.0f} to {max(gaps):.0f})"
                print(f"{name:<56}{outcomes[0]:<5}{statistics.median(gaps):4.0f} ms {spread}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))

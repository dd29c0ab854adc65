"""Seeded properties of our parsers: good requests come back whole, and no bad one is a 500."""

import json
import random
import tracemalloc
import zlib

import msgspec
import numpy as np
import pytest
import tritonclient.grpc as grpc_client
import tritonclient.http as http_client
from tritonclient.grpc._utils import _get_inference_request
from tritonclient.utils import np_to_triton_dtype

import greenroom as gr
from generation import scripted
from greenroom.server.http import json_text
from greenroom.server.kserve import grpc_messages
from greenroom.server.kserve.http_tensors import CallReader
from greenroom.server.kserve.tensors import to_raw
from greenroom.server.kserve.text_models import _SETTINGS
from serving.live import direct
from support import serving

LIMITS = gr.ServerLimits(max_tensor_bytes=2**16, max_values=2**12, max_nesting=12)
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2**31, 2**63, 2**64, 10**400, 0.5, 1e308, float("nan")),
    *("", "x", "\ud800", "#1", "BYTES", "FP16", "\0", "x" * 300),
    *([], [[]], [1, [2]], [0, 2**62], [1] * 70, ["a", 1], {}, {"x": {}}, {"1": None}),
]
PARAMETERS = [
    "priority",
    "timeout",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "binary_data_output",
]


def random_arrays(rng):
    arrays = {}
    for index in range(rng.randint(1, 3)):
        shape = [rng.randint(0, 3) for _ in range(rng.randint(1, 3))]
        count, dtype = (
            int(np.prod(shape)),
            np.dtype(rng.choice(["?", "u1", "u8", "i2", "i8", "f4", "f8", "O"])),
        )
        if dtype.hasobject:
            items = ["".join(rng.choices('a"\\[é\0', k=rng.randint(0, 5))) for _ in range(count)]
            array = np.array([item.encode() for item in items], object)
        elif dtype.kind == "b":
            array = np.array([rng.random() < 0.5 for _ in range(count)], bool)
        else:
            array = np.frombuffer(rng.randbytes(count * dtype.itemsize), dtype)
        arrays[f"t{index}"] = array.reshape(shape)
    return arrays


def inputs_of(library, arrays, **options):
    for name, array in arrays.items():
        made = library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        made.set_data_from_numpy(array, **{key: choose() for key, choose in options.items()})
        yield made


def http_request(rng, arrays, **options):
    inputs = list(inputs_of(http_client, arrays, binary_data=lambda: rng.random() < 0.5))
    content, length = http_client.InferenceServerClient.generate_request_body(inputs, **options)
    return content[:length], content[length:] if length else b""


def with_an_odd_value(rng, document):
    """A copy, with one part replaced or left out."""
    if not isinstance(document, dict | list) or not document or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    copy = document.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = with_an_odd_value(rng, copy[key])
    if rng.random() < 0.05:
        del copy[key]
    return copy


def damaged(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + rng.choice([0, 1, 1, 999]) :]


def post_infer(client, head, tail, **headers):
    headers["inference-header-content-length"] = str(len(head))
    return client.post("/v2/models/m/infer", content=head + tail, headers=headers)


async def test_http_requests_come_back_whole_or_are_refused_as_the_clients_fault():
    statuses = set()
    async with serving(lambda batch: {"ok": np.ones(1)} | dict(batch)) as (engine, _):
        async with direct(engine, limits=LIMITS) as client:
            for seed in range(200):
                rng = random.Random(seed)
                head, tail = http_request(rng, arrays := random_arrays(rng))
                reply = await post_infer(client, head, tail)
                length = int(reply.headers["inference-header-content-length"])
                result = http_client.InferResult.from_response_body(reply.content, False, length)
                for name, array in arrays.items():
                    np.testing.assert_array_equal(result.as_numpy(name), array, seed, strict=True)
                document = json.loads(head) | {"id": "a", "outputs": [{"name": "ok"}]}
                document["parameters"] = {rng.choice(PARAMETERS): 0}
                odd = [json.dumps(with_an_odd_value(rng, document)).encode() for _ in range(3)]
                whole = damaged(rng, head + tail)
                for sent in (
                    *((each, tail) for each in odd),
                    (whole[: len(head)], whole[len(head) :]),
                ):
                    reply = await post_infer(client, *sent)
                    assert reply.status_code in (200, 400, 413), (seed, sent, reply.text)
                    statuses.add(reply.status_code)
    assert statuses == {200, 400, 413}


def test_a_remembered_request_reads_as_a_new_one_does():
    def read(reader, head, tail):
        try:
            call, binary = reader.read(head + tail, b"%d" % len(head))
        except gr.InvalidRequest as error:
            return str(error)
        inputs = {name: (a.dtype, a.shape, to_raw(a)) for name, a in call.inputs.items()}
        seen = call.id, inputs, call.outputs, dict(call.parameters), binary
        call.parameters.clear()  # As serving it does.
        return seen

    remembering = CallReader(LIMITS)
    for seed in range(200):
        rng = random.Random(seed)
        head, tail = http_request(rng, random_arrays(rng), priority=1)
        rest = b"," + head[1:]
        heads = [b'{"id": "a"' + rest, b'{"id":"b"' + rest, rest, head, head]
        heads += [
            b'{"id":"%b","%b":"z"' % (n, key) + rest
            for key in (b"id", rb"i\u0064")
            for n in (b"1", b"2")
        ]
        for each in heads:
            for data in rng.randbytes(len(tail)), tail, tail + b"!":
                assert read(remembering, each, data) == read(CallReader(LIMITS), each, data), seed
    assert remembering._cache


async def test_no_setting_of_generate_is_the_servers_fault():
    names = [*_SETTINGS, "text_input", "id", "stream", "sampling_parameters", "cache_salt"]
    script = scripted.Script()
    script.faults = dict.fromkeys(range(1000), 0)
    async with scripted.serving(script) as (engine, _, _), direct(engine) as client:
        for name in set(names) - {"json_schema", "regex", "choice"}:  # The script has no grammar.
            for value in ODD_VALUES:
                sent = json.dumps({"text_input": "hi", "max_new_tokens": 1, name: value})
                reply = await client.post("/v2/models/m/generate", content=sent)
                assert reply.status_code in (200, 400, 413), (sent, reply.text)


def summary(call):
    arrays = [(name, a.dtype, a.shape, to_raw(a)) for name, a in call.inputs.items()]
    return call.id, arrays, call.outputs, repr(sorted(call.parameters.items()))


def test_grpc_requests_are_read_whole_or_refused():
    reader, kind = grpc_messages.MessageReader(LIMITS), grpc_messages.message("ModelInferRequest")

    def read(data):
        """Twice, since the second may come from what the first left."""
        first, second = (reader.read(grpc_messages.parse(kind, data), data)[0] for _ in range(2))
        assert summary(first) == summary(second)
        return second

    refused = 0
    for seed in range(400):
        rng = random.Random(seed)
        inputs = list(inputs_of(grpc_client, arrays := random_arrays(rng)))
        request = _get_inference_request("m", inputs, "", "a", None, 3, True, False, 1, 9, None)
        request.parameters["triton_enable_empty_final_response"].bool_param = False
        call = read(data := request.SerializeToString(deterministic=True))
        flags = {"sequence_start": True, "sequence_end": False}
        assert call.parameters == {"sequence_id": 3, "priority": 1, "timeout": 9} | flags
        assert (call.id, list(call.inputs)) == ("a", list(arrays)), seed
        for name, array in arrays.items():
            np.testing.assert_array_equal(call.inputs[name], array, seed, strict=True)
        for _ in range(10):
            try:
                read(damaged(rng, data))
            except gr.InvalidRequest:
                refused += 1
    assert 0 < refused < 4000


def test_nesting_is_measured_exactly_whatever_the_strings_hold(monkeypatch):
    def document(rng, depth):
        word = "".join(rng.choices('[]{}",\\', k=rng.randint(0, 6)))
        if not depth:
            return word
        parts = [document(rng, depth - 1), document(rng, rng.randint(0, min(depth - 1, 1)))]
        rng.shuffle(parts)
        return parts if rng.random() < 0.5 else {word: parts[0], word + "\\": parts[1]}

    monkeypatch.setattr(json_text, "_PIECE_BYTES", 7)
    for seed in range(300):
        rng = random.Random(seed)
        made = document(rng, depth := rng.randint(2, 9))
        text, decoder = json.dumps(made).encode(), msgspec.json.Decoder()
        assert json_text.parse_json(text, decoder, gr.ServerLimits(max_nesting=depth)) == made
        with pytest.raises(gr.InvalidRequest, match="max_nesting"):
            json_text.parse_json(text, decoder, gr.ServerLimits(max_nesting=depth - 1))


async def test_what_passes_a_limit_is_refused_before_its_memory_is_taken():
    bomb = zlib.compress(bytes(2**26), 1)
    many = b'{"inputs": [], "parameters": {"a": [' + b"[]," * 300_000 + b"[]]}}"
    limits = gr.ServerLimits(max_body_bytes=2**20, max_values=1000)
    async with serving(lambda batch: {}) as (engine, _), direct(engine, limits=limits) as client:
        for content, headers in (bomb, {"content-encoding": "deflate"}), (many, {}):
            tracemalloc.start()
            try:
                reply = await client.post("/v2/models/m/infer", content=content, headers=headers)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            assert reply.status_code == 413
            assert peak < 15 * 2**20  # Unchecked, they take 64 MiB and 20 MiB.

"""The real `openai` client against a real server and a real chat model."""

import asyncio
import json
import math
import random
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pydantic
import pytest
import pytest_asyncio
import transformers
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

import greenroom as gr
from greenroom.server.openai import requests, responses
from serving.live import listening
from support import batching, until

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The client's view of the completions route.
]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": "org/chat", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
STORY = {"model": "org/chat", "prompt": "Once upon a time", "temperature": 0, "max_tokens": 6}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served():
    """Mounted under a prefix, and behind the kind of middleware that hides disconnects."""
    batches = []

    @gr.batched(max_batch_size=8, priority_levels=4)
    def embed(texts):
        batches.append(texts)
        odd = {"nan": [math.nan], "word": "text", "bad": ValueError("no"), "ragged": [[1], []]}
        return [odd.get(text, np.array([len(text), 0.5, -1], np.float32)) for text in texts]

    async with gr.Engine() as engine:
        model = gr.LLM(SOURCE, threads=1, max_batch_size=4)
        config = gr.ModelConfig(max_pending_requests=8)
        llm = await engine.load("org/chat", model, config)
        await engine.load("embed", embed)
        await engine.load("tensors", lambda batch: dict(batch), batching())
        app = Starlette(
            routes=[Mount("/ai", gr.inference_app(engine, api_key="secret"))],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=lambda asked, on: on(asked))],
        )
        async with listening(app) as address:
            url = f"http://{address}/ai/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="secret", max_retries=0) as client:
                yield SimpleNamespace(
                    engine=engine,
                    llm=llm,
                    client=client,
                    url=url,
                    batches=batches,
                    chat=client.chat.completions.create,
                    complete=client.completions.create,
                    stats=lambda: engine.stats().models["org/chat"],
                )


async def test_models_are_those_that_these_routes_can_serve(served):
    assert [model.id async for model in served.client.models.list()] == ["embed", "org/chat"]
    assert (await served.client.models.retrieve("org/chat")).id == "org/chat"
    with pytest.raises(openai.NotFoundError):
        await served.client.models.retrieve("tensors")


async def test_a_chat_whole_and_streamed_is_what_the_library_gives(served):
    expected = await served.llm.generate(QUESTION, gr.Sampling(max_new_tokens=12, temperature=0))
    assert "Paris" in expected.text and expected.finish_reason == "stop"
    reply = await served.chat(**CHAT, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == "stop"
    assert reply.usage.total_tokens == expected.usage.total_tokens
    assert reply.usage.prompt_tokens_details.cached_tokens > 0
    assert served.engine.explain(reply.id).outcome == "succeeded"
    scored = choice.logprobs.content
    assert "".join(token.token for token in scored) == expected.text
    for token in scored:
        best, second = token.top_logprobs
        assert (best.token, best.logprob) == (token.token, token.logprob) and second.logprob < 0

    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, last = [chunk async for chunk in await served.chat(**CHAT, **options)]
    opening, *parts = [chunk.choices[0] for chunk in chunks]
    assert (opening.delta.role, opening.delta.content, opening.logprobs) == ("assistant", "", None)
    assert "".join(part.delta.content for part in parts) == expected.text
    assert [part.delta.role for part in parts] == [None] * len(parts)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    streamed = [token.logprob for part in parts for token in part.logprobs.content]
    assert streamed == pytest.approx([token.logprob for token in scored], abs=1e-3)
    assert (last.choices, last.usage.total_tokens) == ([], expected.usage.total_tokens)


async def test_a_reply_can_be_sent_back_as_it_came(served):
    said = (await served.chat(**CHAT)).choices[0].message
    more = {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}
    reply = await served.chat(**CHAT | {"messages": [*QUESTION, said.model_dump(), more]})
    assert "Rome" in reply.choices[0].message.content


async def test_a_stop_string_is_cut_from_both_forms(served):
    reply = await served.chat(**CHAT, stop=["France is"])
    chunks = [c async for c in await served.chat(**CHAT, stop="France is", stream=True)]
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert reply.choices[0].message.content == streamed == "The capital of "


async def test_the_bytes_of_tokens_join_to_characters_that_they_split(served):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "語"}}}
    (choice,) = (await served.chat(**CHAT, response_format=schema, logprobs=True)).choices
    raw = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert raw.decode() == choice.message.content and json.loads(raw) == "語"


async def test_the_clients_own_parser_gets_its_schema(served):
    class Answer(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        capital: bool

    reply = await served.client.chat.completions.parse(
        **CHAT | {"max_tokens": 60}, response_format=Answer
    )
    assert reply.choices[0].message.parsed.city == "Paris"


async def test_completions_of_text_and_of_ids_with_echo_and_logprobs(served):
    (plain,) = (await served.complete(**STORY, logprobs=1)).choices
    assert plain.finish_reason == "length" and "".join(plain.logprobs.tokens) == plain.text
    whole = STORY["prompt"] + plain.text
    for token, offset in zip(plain.logprobs.tokens, plain.logprobs.text_offset, strict=True):
        assert whole[offset:].startswith(token)
    assert (await served.complete(**STORY, echo=True)).choices[0].text == whole
    encode = transformers.AutoTokenizer.from_pretrained(SOURCE).encode
    ids = encode(STORY["prompt"])
    assert (await served.complete(**STORY | {"prompt": ids})).choices[0].text == plain.text
    banned = {str(encode(plain.text)[0]): -100}
    assert (await served.complete(**STORY, logit_bias=banned)).choices[0].text != plain.text


async def test_an_echo_scores_every_token_of_the_prompt_and_lists_an_end_token(served):
    ids = served.llm.tokenizer.encode("<|im_start|>Paris is in France", special_tokens=False)
    scoring = gr.Sampling(max_new_tokens=1, prompt_logprobs=True)
    expected = (await served.llm.generate(ids, scoring)).prompt_logprobs
    call = STORY | {"prompt": [ids], "echo": True, "logprobs": 1, "logit_bias": {"2": 100}}
    (choice,) = (await served.complete(**call)).choices
    scored = choice.logprobs
    assert "".join(scored.tokens) == f"{choice.text}<|im_end|>"
    assert scored.token_logprobs[:-1] == pytest.approx(expected, abs=1e-3)
    assert scored.top_logprobs[0] is None and len(scored.top_logprobs[1]) == 2
    assert scored.text_offset[-2:] == [len(choice.text) - len(" France"), len(choice.text)]
    (chunk,) = [chunk async for chunk in await served.complete(**call, stream=True)]
    assert chunk.choices[0].logprobs.tokens == scored.tokens

    reply = await served.complete(**STORY | {"max_tokens": 0}, echo=True, logprobs=0)
    (choice,) = reply.choices
    assert choice.text == "".join(choice.logprobs.tokens) == STORY["prompt"]
    assert reply.usage.completion_tokens == 0
    with pytest.raises(openai.APIStatusError, match="the limit is 4,194,304"):
        await served.complete(**STORY | {"prompt": [1] * 2000}, n=128, echo=True, logprobs=20)


async def test_the_fields_that_vllm_adds(served):
    async def text(**fields):
        return (await served.chat(**CHAT, extra_body=fields)).choices[0].message.content

    (france,) = served.llm.tokenizer.encode(" France", special_tokens=False)
    assert await text(stop_token_ids=[france]) == "The capital of"
    assert "Paris.<|im_end|>" in await text(skip_special_tokens=False, ignore_eos=True)
    assert await text(structured_outputs={"choice": ["Paris", "Rome"]}) == "Paris"
    digits = await text(structured_outputs={"regex": r"[0-9]{3}"})
    assert len(digits) == 3 and digits.isdigit()

    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = [c async for c in await served.complete(**STORY, stream=True, stream_options=usage)]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 6, 6]
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {4}


async def test_tokenize_counts_what_a_request_would_be_charged(served):
    async with httpx.AsyncClient(headers={"authorization": "Bearer secret"}) as client:

        async def post(route, **body):
            return (await client.post(f"{served.url}/../{route}", json=body)).json()

        chat = await post("tokenize", messages=QUESTION)
        assert chat["count"] == (await served.chat(**CHAT)).usage.prompt_tokens
        card = await served.client.models.retrieve("org/chat")
        assert chat["max_model_len"] == card.max_model_len == 8192
        text = await post("tokenize", model="org/chat", prompt="Hi you", return_token_strs=True)
        assert text["token_strs"] == ["Hi", " you"]
        assert await post("detokenize", tokens=[1, *text["tokens"]]) == {
            "prompt": "<|im_start|>Hi you"
        }
        assert "ids run from 0" in (await post("detokenize", tokens=[2**40]))["error"]["message"]


async def test_several_prompts_and_choices_are_seeded_and_keep_their_indices(served):
    call = STORY | {"prompt": ["Once upon a time", "1, 2, 3,"], "temperature": 1.5}
    reply = await served.complete(**call, n=2, seed=-7)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12, 24)
    streamed = [""] * 4
    async for chunk in await served.complete(**call, n=2, seed=-7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "absent"}, 404, "No model named 'absent'"),
        ({"model": "embed"}, 400, "needs a language model"),
        ({"messages": []}, 400, "messages"),
        ({"max_tokens": 10**6}, 400, "max_seq_len"),
        ({"temperature": -1}, 400, "temperature"),
        ({"extra_body": {"min_tokens": 13}}, 400, "min_tokens is 13, which is above max_tokens"),
        ({"messages": QUESTION * 129, "n": 128}, 413, "the limit is 16,384"),
        ({"modalities": ["audio"]}, 400, "modalities"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"functions": [{"name": "f"}]}, 400, "Use tools"),
        ({"n": 129}, 400, "the limit is 128"),
        ({"n": 9, "max_tokens": 500, "extra_body": {"ignore_eos": True}}, 429, "max_pending"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, 400, "99999"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "takes no tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, '"text"'),
        ({"messages": [{"role": "user", "content": "a" * 2**20}]}, 400, "max_prompt_length"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format needs"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, 400, "needs both"),
        ({"response_format": {"type": "json_schema", "json_schema": {"enum": [1]}}}, 400, "enum"),
        ({"messages": [{"role": "user", "contents": "Hello"}]}, 400, 'no "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, '"text": ...'),
        ({"messages": [{"role": "usr", "content": "Hello"}]}, 400, "not 'usr'"),
        ({"messages": [{"role": "function", "content": "4"}]}, 400, "Use tools"),
        ({"tool_choice": "required"}, 400, "there are no tools"),
        ({"max_tokens": 0}, 400, "max_tokens must be"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, 400, "regex cannot be followed"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, 400, "cannot set"),
        ({"extra_body": {"temprature": 1}}, 400, "temprature"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "key"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_has_its_status_and_cause_and_holds_nothing(
    served, change, status, words, stream
):
    with pytest.raises(openai.APIStatusError) as caught:
        await served.chat(**CHAT | change, stream=stream)
    assert caught.value.status_code == status and words in caught.value.body["message"]
    assert ("retry-after" in caught.value.response.headers) == (status == 429)
    await until(lambda: not (served.stats().pending or served.stats().generation.blocks_in_use))


async def test_nulls_and_fields_that_cannot_change_the_answer_are_accepted(served):
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    nulls = dict.fromkeys({*fields, "top_k", "priority", "cache_salt", "other"} - set(CHAT))
    harmless = {
        "metadata": {"team": "a"},
        "parallel_tool_calls": False,
        "service_tier": "auto",
        "modalities": ["text"],
        "safety_identifier": "u",
        "prompt_cache_key": "k",
        "store": True,
        "tools": [],
        "stream_options": {"include_obfuscation": False},
    }
    replies = [await served.chat(**CHAT, extra_body=extra) for extra in ({}, nulls, harmless)]
    assert len({reply.choices[0].message.content for reply in replies}) == 1


async def test_the_clients_stream_helper_counts_each_log_probability_once(served):
    call = CHAT | {"max_tokens": 3, "n": 2, "logprobs": True}
    async with served.client.chat.completions.stream(**call) as stream:
        await stream.until_done()
    choices = stream.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3]


@pytest.mark.parametrize("words", [9_000, 200_000, 600_000], ids=["counted", "unread", "server"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(served, words, stream):
    prompts = ["Hi", ("a " if words != 200_000 else "abc ") * words]
    with pytest.raises(openai.BadRequestError) as caught:
        await served.complete(**STORY | {"prompt": prompts}, stream=stream)
    message = caught.value.body["message"]
    assert caught.value.code == "context_length_exceeded"
    assert message.startswith("This model's maximum context length is ")
    assert "max_new_tokens" not in message


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_behind_a_middleware_stops_generation(served, stream, n):
    before = served.stats()
    body = json.dumps(STORY | {"max_tokens": 5000, "ignore_eos": True, "stream": stream, "n": n})
    url = httpx.URL(served.url)
    _, writer = await asyncio.open_connection(url.host, url.port)
    head = f"POST {url.path}/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    await until(lambda: served.stats().batches >= before.batches + 5)
    writer.close()
    await until(lambda: served.stats().cancelled == before.cancelled + n)
    steps = served.stats().batches
    await until(lambda: not served.stats().generation.blocks_in_use)
    assert served.stats().batches <= steps + 1


async def test_embeddings_are_batched_and_come_in_order_in_both_encodings(served):
    texts = ["a" * length for length in range(1, 21)]
    for encoding in {}, {"encoding_format": "float"}:
        served.batches.clear()
        reply = await served.client.embeddings.create(model="embed", input=texts, **encoding)
        assert [(e.index, e.embedding) for e in reply.data] == [
            (index, [index + 1, 0.5, -1]) for index in range(20)
        ]
        assert list(map(len, served.batches)) == [8, 8, 4]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "org/chat"}, 400, "or a @batched function"),
        ({"input": [[1, 2]]}, 400, "must be text"),
        ({"input": []}, 400, "1 to 2048"),
        ({"dimensions": 2}, 400, "gives 3"),
        ({"input": "word"}, 400, "no embedding model"),
        ({"input": "ragged"}, 400, "no embedding model"),
        ({"input": "nan"}, 500, "NaN"),
        ({"input": ["good", "bad"]}, 500, "ValueError"),
    ],
)
async def test_a_bad_embedding_call_says_why(served, change, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        await served.client.embeddings.create(**{"model": "embed", "input": "a"} | change)
    assert caught.value.status_code == status and words in caught.value.body["message"]


async def test_a_priority_reaches_the_models_queue(served, tmp_path):
    await served.chat(**CHAT | {"max_tokens": 1}, n=2, extra_body={"priority": 3})
    await served.client.embeddings.create(model="embed", input="a", extra_body={"priority": 2})
    served.engine.save_trace(file := tmp_path / "trace.json")
    latest = sorted(json.loads(file.read_bytes())["requests"], key=lambda each: each["number"])[-3:]
    assert [request["level"] for request in latest] == [3, 3, 2]


async def test_any_value_in_any_field_is_answered_or_refused_as_the_clients_fault(served):
    values = [None, True, 0, -1, 2, 10**30, 1e308, -0.5, "", "x", [], [[]], [""], [2**64], [-1]]
    values += [[1, "a"], {}, {"1": 1e308}, {"-1": 1}, {"type": "json_object"}, [{"role": ""}]]
    routes = [
        ("chat/completions", CHAT | {"max_tokens": 1}, requests.ChatBody),
        ("completions", STORY | {"max_tokens": 1}, requests.CompletionBody),
        (
            "responses",
            {"model": "org/chat", "input": "a", "max_output_tokens": 1},
            responses.ResponseBody,
        ),
        ("../tokenize", {"prompt": "a"}, requests.TokenizeBody),
        ("../detokenize", {"tokens": [1]}, requests.DetokenizeBody),
        ("embeddings", {"model": "embed", "input": "a"}, requests.EmbeddingBody),
    ]
    chance, statuses = random.Random(7), set()
    async with httpx.AsyncClient(headers={"authorization": "Bearer secret"}) as client:
        for _ in range(400):
            path, good, kind = chance.choice(routes)
            fields = sorted(set(kind.__struct_fields__) - {"max_tokens", "max_output_tokens"})
            body = good | {name: chance.choice(values) for name in chance.sample(fields, 2)}
            reply = await client.post(f"{served.url}/{path}", json=body, timeout=60)
            statuses.add(reply.status_code)
            assert reply.status_code in (200, 400, 404), (body, reply.text)
    assert {200, 400} <= statuses

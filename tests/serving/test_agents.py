"""Tool calls, reasoning and `/v1/responses`, through the real `openai` client."""

import json
from types import SimpleNamespace

import httpx
import openai
import pydantic
import pytest
import pytest_asyncio
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import greenroom as gr
from generation.chatting import load_parrot, template, tool
from serving.live import listening

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = tool("weather", True, city={"type": "string"})
FLAT_TOOL = {"type": "function", **TOOL["function"]}
ARGUMENTS = ['{"city": "Oslo"}', '{"city": "Bärn"}']
CALLS = "<think>Hm.</think>Wait." + "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
    for arguments in ARGUMENTS
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served():
    async with gr.Engine() as engine:
        _, model = await load_parrot(engine, template("hermes"))
        async with listening(gr.inference_app(engine)) as address:
            url = f"http://{address}/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="k", max_retries=0) as client:
                yield SimpleNamespace(client=client, model=model, url=url)


@pytest.mark.parametrize("strict", [True, False])
async def test_a_chats_calls_whole_and_streamed_and_sent_back(served, strict):
    served.model.says, chats = CALLS, served.client.chat.completions
    tools = [tool("weather", strict, city={"type": "string"})]
    call = {"model": "m", "messages": QUESTION, "tools": tools, "temperature": 0}
    whole = ChatCompletion.model_validate((await chats.create(**call)).to_dict())
    state, pieces = openai.lib.streaming.chat.ChatCompletionStreamState(), 0
    async for chunk in await chats.create(**call, stream=True):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        pieces += bool(chunk.choices[0].delta.tool_calls)
    assert pieces > 20 if strict else pieces == 2
    for (choice,) in whole.choices, state.get_final_completion().choices:
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "Wait.")
        assert message.reasoning == message.reasoning_content == "Hm."
        calls = [(c.function.name, c.function.arguments, len(c.id)) for c in message.tool_calls]
        assert calls == [("weather", arguments, 9) for arguments in ARGUMENTS]

    served.model.says = "Cold."
    results = [{"role": "tool", "tool_call_id": c.id, "content": "-4"} for c in message.tool_calls]
    reply = await chats.create(**call | {"messages": [*QUESTION, message, *results]})
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (
        "Cold.",
        None,
    )
    assert all(text in served.model.prompt for text in (*ARGUMENTS, "Hm.", "tool: -4"))


async def test_a_responses_items_whole_and_streamed_and_sent_back(served):
    served.model.says, responses = CALLS, served.client.responses
    call = {"model": "m", "input": "Weather?", "tools": [FLAT_TOOL], "temperature": 0}
    whole = Response.model_validate((await responses.create(**call)).to_dict())
    async with responses.stream(**call) as stream:
        async for _ in stream:
            pass
        streamed = await stream.get_final_response()
    for response in whole, streamed:
        reasoning, message, *calls = response.output
        assert (reasoning.content[0].text, message.content[0].text) == ("Hm.", "Wait.")
        assert [(c.name, c.arguments) for c in calls] == [("weather", a) for a in ARGUMENTS]
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == (
            "completed",
            3,
        )

    served.model.says = "Cold."
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "-4"} for c in calls
    ]
    history = [*QUESTION, *whole.output, *results]
    reply = await responses.create(**call | {"input": history}, instructions="Be brief.")
    assert reply.output_text == "Cold."
    turn = "system: Be brief.;user: Weather?;assistant: <think>Hm.</think>Wait.<tool_call>"
    assert turn in served.model.prompt and served.model.prompt.count("tool: -4") == 2


async def test_every_event_is_named_numbered_and_of_the_clients_types(served):
    served.model.says = CALLS
    body = {"model": "m", "input": "?", "tools": [FLAT_TOOL], "temperature": 0, "stream": True}
    async with httpx.AsyncClient() as client:
        text = (await client.post(f"{served.url}/responses", json=body)).text
    kinds, joined, read = [], "", pydantic.TypeAdapter(ResponseStreamEvent).validate_python
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = read(json.loads(data.removeprefix("data: ")))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        joined += getattr(event, "delta", "")
        kinds += [] if event.type.endswith("delta") else [event.type.removeprefix("response.")]
    assert joined == "Hm.Wait." + "".join(ARGUMENTS)
    opened, closed = (
        ["output_item.added", "content_part.added"],
        ["content_part.done", "output_item.done"],
    )
    assert kinds == [
        *("created", "in_progress"),
        *(*opened, "reasoning_text.done", *closed),
        *(*opened, "output_text.done", *closed),
        *("output_item.added", "function_call_arguments.done", "output_item.done") * 2,
        "completed",
    ]


async def test_a_response_follows_a_schema_or_a_choice_and_says_when_it_is_cut_short(served):
    class Answer(pydantic.BaseModel):
        cold: bool

    served.model.says, call = "Cold.", {"model": "m", "input": "?", "temperature": 0}
    responses = served.client.responses
    assert isinstance((await responses.parse(**call, text_format=Answer)).output_parsed, Answer)
    clock = {"type": "function", "name": "clock"}
    for choice in clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}:
        forced = await responses.create(**call, tools=[FLAT_TOOL, clock], tool_choice=choice)
        assert [(item.name, item.arguments) for item in forced.output] == [("clock", "{}")]
    cut = await responses.create(**call, max_output_tokens=2, top_logprobs=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [token.token for token in cut.output[0].content[0].logprobs] == ["C", "o"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        ({"conversation": "conv_1"}, "conversation needs stored state"),
        ({"background": True}, "background needs stored state"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, '"text"'),
        ({"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_output_tokens": 10**6}, "lower max_output_tokens"),
    ],
)
async def test_what_a_response_cannot_do_is_refused_by_name(served, change, words):
    for stream in False, True:
        with pytest.raises(openai.BadRequestError) as caught:
            await served.client.responses.create(
                **{"model": "m", "input": "?"} | change, stream=stream
            )
        assert words in caught.value.body["message"]


async def test_a_response_cannot_be_fetched_again(served):
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        await served.client.responses.retrieve("resp_1")


async def test_a_failure_after_the_first_event_reaches_the_client(served):
    served.model.says = "ab"
    dead_end = {"structured_outputs": {"regex": "ab?"}, "stop_token_ids": [65], "min_tokens": 9}
    events = await served.client.responses.create(
        model="m", input="?", stream=True, extra_body=dead_end
    )
    with pytest.raises(openai.APIError, match="No token can come next"):
        assert [event async for event in events]

"""Tool calls and reasoning, in each family's format, whole and streamed."""

import json
import random

import pydantic
import pytest

import greenroom as gr
from generation.chatting import PLAIN, load_parrot, template, tool
from generation.scripted import greedy
from greenroom_actors.schedulers.generation.chat import read_chat
from greenroom_actors.schedulers.generation.output.results import Completion

CHAT = [{"role": "user", "content": "Weather?"}]
CITY = {"enum": ["Oslo", "Bern"]}
TOOLS = [tool("weather", city=CITY), tool("clock", utc={"type": "boolean"})]
STRICT = [tool("weather", True, city=CITY), tool("clock", True, utc={"type": "boolean"})]
OSLO, UTC = '{"city": "Oslo"}', '{"utc": true}'
A, B = f'{{"name": "weather", "arguments": {OSLO}}}', f'{{"name": "clock", "arguments": {UTC}}}'
BOTH = [("weather", OSLO), ("clock", UTC)]
TWO_CALLS = {
    "hermes": f"<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>",
    "llama": f"<|python_tag|>{A}; {B}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{A}, {B}]",
    "mistral-args": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]clock[ARGS]{UTC}",
    "granite-3": f"<|tool_call|>[{A}, {B}]",
}
FORMATS = pytest.mark.parametrize("family", TWO_CALLS)
MARKERS = pytest.mark.parametrize("special", [True, False], ids=["special", "spelt"])


@pytest.fixture
async def engine():
    async with gr.Engine() as engine:
        yield engine


def parts(*deltas):
    """(reasoning, text, calls, finish reason) of a result, or of a stream's deltas joined."""
    calls = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        calls[call.index, call.id] = (
            call.name,
            calls.get((call.index, call.id), ("", ""))[1] + call.arguments,
        )
    reasoning = "".join(delta.reasoning or "" for delta in deltas)
    return (
        reasoning,
        "".join(d.text for d in deltas),
        list(calls.values()),
        deltas[-1].finish_reason,
    )


async def streamed(llm, sampling=None, **options):
    async with llm.stream(CHAT, sampling or greedy(), **options) as deltas:
        return [delta async for delta in deltas]


async def answer(llm, sampling=None, **options):
    """The parts of the whole reply, which a stream must give too."""
    whole = parts(await llm.generate(CHAT, sampling or greedy(), **options))
    assert parts(*await streamed(llm, sampling, **options)) == whole
    return whole


@FORMATS
@MARKERS
async def test_two_calls_after_reasoning_and_back_into_the_history(engine, family, special):
    llm, model = await load_parrot(engine, template(family), special=special)
    model.says = f"<think>\nHm <b>\n</think>\n\n{TWO_CALLS[family]}"
    assert await answer(llm, tools=TOOLS) == ("Hm <b>", "", BOTH, "tool_calls")

    message = (await llm.generate(CHAT, greedy(), tools=TOOLS)).message
    message["tool_calls"][0]["id"] = "call_from_another_server"
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "-4"} for c in message["tool_calls"]
    ]
    model.says = "Cold {today}."
    reply = await llm.generate([*CHAT, message, *results], greedy(), tools=TOOLS)
    assert parts(reply) == ("", "Cold {today}.", [], "stop")
    assert all(text in model.prompt for text in (OSLO, UTC, "Hm <b>", "tool: -4"))


@pytest.mark.parametrize(
    "said",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
        '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call> Done.',
        '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "made_up", "arguments": {}}\n</tool_call>',
        "Use <tool_call> for that, or <tool_",
    ],
)
@MARKERS
async def test_a_call_that_is_cut_off_or_malformed_is_text(engine, said, special):
    llm, model = await load_parrot(engine, template("hermes"), special=special)
    model.says = said
    assert await answer(llm, tools=TOOLS) == ("", said, [], "stop")


@FORMATS
async def test_any_jumble_of_pieces_gives_the_same_parts_however_it_is_cut(engine, family):
    llm, _ = await load_parrot(engine, template(family), special=False)
    whole, chance = TWO_CALLS[family], random.Random(family)
    choice = read_chat(CHAT, TOOLS).tool_choice

    def parsed(*pieces):
        parse = llm.tokenizer.output_parser([0], greedy(), choice).parse
        ends = [None] * (len(pieces) - 1) + ["stop"]
        deltas = [
            Completion(id=0, token_ids=[], text=t, finish_reason=e) for t, e in zip(pieces, ends)
        ]
        return parts(*map(parse, deltas))

    for _ in range(200):
        cuts = [chance.randrange(len(whole)) for _ in range(2)]
        pieces = [whole[: cuts[0]], whole[cuts[1] :], " ", "é\n", "<think>", "</think>", '"\\', "{"]
        said = "".join(chance.choices([whole, *pieces], k=4))
        _, text, calls, _ = found = parsed(said)
        assert parsed(*said, "") == parsed(said[: cuts[0]], said[cuts[0] :]) == found, said
        assert calls or "think>" in said or text == said


@FORMATS
@MARKERS
async def test_a_required_call_follows_its_schema_whatever_the_model_wants(engine, family, special):
    llm, model = await load_parrot(engine, template(family), special=special)
    model.says = "No."
    thinkless = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    clock = {"type": "function", "function": {"name": "clock"}}
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    for seed, choice in enumerate(["required", "required", clock, only]):
        sampling = gr.Sampling(
            seed=seed,
            max_new_tokens=200,
            logit_bias={llm.tokenizer.encode(",", special_tokens=False)[0]: -9, 256: 9},
        )
        _, text, calls, reason = await answer(llm, sampling, tool_choice=choice, **thinkless)
        assert (text, reason, len(calls)) == ("", "tool_calls", 1)
        valid = [("clock", {"utc": value}) for value in (True, False)]
        valid += [("weather", {"city": city}) for city in CITY["enum"] if choice == "required"]
        assert (calls[0][0], json.loads(calls[0][1])) in valid


@FORMATS
@MARKERS
async def test_strict_tools_leave_the_choice_to_the_model(engine, family, special):
    llm, model = await load_parrot(engine, template(family), special=special)
    model.says = "It is <cold>."
    assert await answer(llm, tools=STRICT) == ("", model.says, [], "stop")
    model.says = TWO_CALLS[family]
    calls = BOTH[:1] if family == "llama" else BOTH  # Its template takes one call in a turn.
    assert await answer(llm, tools=STRICT) == ("", "", calls, "tool_calls")
    assert (await answer(llm, tools=TOOLS, parallel_tool_calls=False))[2] == BOTH[:1]
    deltas = await streamed(llm, tools=STRICT)
    assert sum(bool(delta.tool_calls) for delta in deltas) >= len(OSLO)
    model.says = model.says.replace("Oslo", "Rome")
    assert json.loads((await answer(llm, tools=STRICT))[2][0][1])["city"] in CITY["enum"]


async def test_a_schema_for_the_answer_goes_with_reasoning_and_tools(engine):
    class Place(pydantic.BaseModel):
        name: str

    llm, model = await load_parrot(engine, template("hermes", opening="<think>"))
    sampling = greedy(json_schema=Place)
    model.says = 'So.</think>{"name": "Bern"}'
    assert await answer(llm, sampling) == ("So.", '{"name": "Bern"}', [], "stop")
    assert await answer(llm, sampling, tools=TOOLS) == ("So.", '{"name": "Bern"}', [], "stop")
    model.says = f"So.</think>{TWO_CALLS['hermes']}"
    assert await answer(llm, sampling, tools=TOOLS) == ("So.", "", BOTH, "tool_calls")
    assert await answer(llm, greedy(2)) == ("So", "", [], "length")
    model.says = "Plain."
    off = {"reasoning_effort": "none"}
    assert await answer(llm, chat_template_kwargs=off) == ("", "Plain.", [], "stop")


async def test_none_hides_the_tools(engine):
    llm, model = await load_parrot(engine, template("hermes"), special=False)
    model.says = TWO_CALLS["hermes"]
    assert await answer(llm, tools=TOOLS, tool_choice="none") == ("", model.says, [], "stop")
    assert "weather" not in model.prompt


async def test_transformers_parser_reads_a_format_that_has_a_response_template(engine):
    llm, model = await load_parrot(engine, template("harmony"))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    model.says = f"{thought}<|channel|>final<|message|>Cold."
    assert await answer(llm) == ("Hm.", "Cold.", [], "stop")
    model.says = f"{thought}<|channel|>commentary to=functions.weather json<|message|>{OSLO}"
    assert await answer(llm, tools=TOOLS) == ("Hm.", "", BOTH[:1], "tool_calls")
    model.says = model.says[:-3]
    _, text, calls, _ = await answer(llm, tools=TOOLS)
    assert text.endswith(OSLO[:-3]) and not calls


@MARKERS
async def test_arguments_in_xml_take_the_types_of_their_schema(engine, special):
    llm, model = await load_parrot(engine, template("qwen-xml"), special=special)
    call = "<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool("weather", city={"type": "string"}), TOOLS[1]]
    model.says = call.format("weather", "city", " 12") + "\n" + call.format("clock", "utc", "true")
    _, text, calls, reason = await answer(llm, tools=tools)
    assert (text, reason) == ("", "tool_calls")
    assert calls == [("weather", '{"city": " 12"}'), BOTH[1]]
    for broken in model.says[:50], model.says.replace("</parameter>", ""):
        model.says = broken
        assert await answer(llm, tools=tools) == ("", model.says, [], "stop")


@pytest.mark.parametrize(
    ("source", "cause"), [(PLAIN, "takes no tools"), (template("unknown"), "does not know")]
)
async def test_a_model_with_no_known_format_only_makes_a_forced_call(engine, source, cause):
    llm, model = await load_parrot(engine, source)
    with pytest.raises(gr.InvalidRequest, match=cause):
        await llm.generate(CHAT, tools=TOOLS)
    model.says = A
    result = await llm.generate(CHAT, greedy(), tools=TOOLS, tool_choice="required")
    assert parts(result) == ("", "", BOTH[:1], "tool_calls")
    await llm.generate([*CHAT, result.message, {"role": "tool", "content": "-4"}], greedy(1))
    assert OSLO in model.prompt and ": -4" in model.prompt


async def test_a_python_function_is_described_by_its_hints_and_docstring(engine):
    def weather(city: str) -> str:
        """Tells the weather.

        Args:
            city: Where it is wanted.
        """

    llm, model = await load_parrot(engine, template("hermes"))
    await llm.generate(CHAT, greedy(1), tools=[weather])
    assert "Where it is wanted." in model.prompt


async def test_wrong_tools_are_refused_with_the_cause(engine):
    llm, _ = await load_parrot(engine, template("hermes"))
    wrong_schema = [tool("f", a={"type": "colour"})]
    for options, cause in [
        ({"tools": [{"name": "f"}]}, "A function is"),
        ({"tools": [tool("a b")]}, "A tool's name"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [tool(f"f{n}") for n in range(257)]}, "the limit is 256"),
        ({"tools": [lambda a: a]}, "type hints"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice has a mistake"),
        ({"tools": TOOLS, "tool_choice": tool("f")}, "not among tools"),
        ({"tools": wrong_schema, "tool_choice": "required"}, "colour"),
        ({"chat_template_kwargs": {"truncation": True}}, "cannot set truncation"),
    ]:
        with pytest.raises(gr.InvalidRequest, match=cause):
            await llm.generate(CHAT, **options)
    with pytest.raises(gr.InvalidRequest, match="chat messages"):
        await llm.generate("text", tools=TOOLS)

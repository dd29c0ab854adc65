"""Agent frameworks and lm-eval, with their defaults, against `greenroom serve` with real models.

`make test-frameworks` runs this, in a venv that has the frameworks and not greenroom.
"""

import asyncio
import json
import os
import subprocess
import textwrap
from pathlib import Path

os.environ.update(
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    OPENAI_API_KEY="k",
)

import agents
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

litellm.telemetry = False

VENV = Path(__file__).parents[2] / ".venv/bin"
MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Oslo?"
MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0}  # The one setting that is not a default, so that a run repeats.


class City(pydantic.BaseModel):
    name: str
    country: str


class WeatherIn(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


@pytest.fixture(scope="module", autouse=True)
def url():
    command = [VENV / "greenroom", "serve", MODEL, "--no-grpc", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("HTTP"))
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("OPENAI_BASE_URL", f"{address}/v1")
                yield f"{address}/v1"
        finally:
            server.kill()


@pytest.fixture
def get_weather():
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "Snow, and 17 degrees below zero."

    yield get_weather
    assert set(asked) == {"Oslo"}


def test_the_sdk_streams_two_strict_calls():
    tools = [openai.pydantic_function_tool(WeatherIn, name="get_weather")]
    both = [{"role": "user", "content": "What is the weather in Oslo and in Bern?"}]
    chats = openai.OpenAI().chat.completions
    with chats.stream(model=MODEL, messages=both, tools=tools, **GREEDY) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments.city for call in calls] == ["Oslo", "Bern"]


@pytest.mark.parametrize("options", [{}, {"streaming": True, "use_responses_api": True}], ids=str)
def test_langchain(url, get_weather, options):
    chat = ChatOpenAI(model=MODEL, base_url=url, **GREEDY, **options)
    said = create_agent(chat, [get_weather]).invoke({"messages": MESSAGES})["messages"]
    assert "17" in said[-1].text
    assert chat.with_structured_output(City).invoke("Describe Oslo.").name == "Oslo"


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
def test_pydantic_ai(get_weather, api):
    async def run():
        agent = pydantic_ai.Agent(f"{api}:{MODEL}", tools=[get_weather], model_settings=GREEDY)
        async with agent.run_stream(QUESTION) as result:
            assert "17" in await result.get_output()
        typed = pydantic_ai.Agent(f"{api}:{MODEL}", output_type=City, model_settings=GREEDY)
        assert (await typed.run("Describe Oslo.")).output.name == "Oslo"

    asyncio.run(run())


def test_openai_agents(url, get_weather):
    async def run():
        # It takes what stands before a slash for the name of a provider.
        own = {"model": f"openai/{MODEL}", "model_settings": agents.ModelSettings(**GREEDY)}
        agent = agents.Agent("helper", tools=[agents.function_tool(get_weather)], **own)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        assert "17" in result.final_output
        typed = await agents.Runner.run(
            agents.Agent("typed", output_type=City, **own), "Describe Oslo."
        )
        assert typed.final_output.name == "Oslo"

    asyncio.run(run())


def test_litellm(url, get_weather):
    tools = [openai.pydantic_function_tool(WeatherIn, name="get_weather")]
    del tools[0]["function"]["strict"]
    call = {"model": f"openai/{MODEL}", "api_base": url, "tools": tools, **GREEDY}
    message = litellm.completion(messages=MESSAGES, **call).choices[0].message
    (asked,) = message.tool_calls
    weather = get_weather(**json.loads(asked.function.arguments))
    history = [*MESSAGES, message, {"role": "tool", "tool_call_id": asked.id, "content": weather}]
    chunks = litellm.completion(messages=history, stream=True, **call)
    assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_the_guides_example():
    guide = (VENV.parents[1] / "docs/guide/tools.md").read_text()
    example = textwrap.indent(guide.split("```python\n")[1].split("```")[0], " " * 8)
    program = (
        "import asyncio, greenroom as gr\nasync def main():\n    async with gr.Engine() as engine:"
    )
    program += f"\n{example}\nasyncio.run(main())"
    assert "17" in subprocess.check_output([VENV / "python", "-c", program], text=True)


SCORES_BY_TRANSFORMERS = """
import json, sys, torch, transformers
name, pairs = json.load(sys.stdin)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
encode, found = transformers.AutoTokenizer.from_pretrained(name).encode, []
for context, rest in pairs:
    tokens, start = torch.tensor(encode(context + rest)), len(encode(context))
    rows = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(1)
    score = rows.gather(1, tokens[start:, None]).sum().item()
    found.append([score, rows.argmax(1).equal(tokens[start:])])
print(json.dumps(found))
"""


def test_lm_evals_loglikelihood_is_that_of_transformers(url):
    capital = "Question: What is the capital of France?\nAnswer: The capital of France is"
    pairs = [(capital, " Paris"), (capital, " Paris."), (capital, " Rome, 語<|end_of_text|>")]
    scorer = LocalCompletionsAPI(model=MODEL, base_url=f"{url}/completions", batch_size=2)
    scores = scorer.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    command, given = [VENV / "python", "-c", SCORES_BY_TRANSFORMERS], json.dumps([MODEL, pairs])
    expected = json.loads(subprocess.check_output(command, input=given, text=True))
    assert [list(score) for score in scores] == [
        [pytest.approx(score, abs=1e-3), greedy] for score, greedy in expected
    ]
    assert {greedy for _, greedy in scores} == {True, False}

"""Each request gets peft's output for its own adapter, whatever shares its steps or its cache."""

import asyncio
import gc
import json
import shutil
import weakref

import openai
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import greenroom as gr
from generation import sweep
from generation.scripted import greedy, report
from generation.tiny import CONFIGS, VOCABULARY, build, generate, loaded, prompts
from greenroom.backends.hf.layers.low_rank import LoraWeights
from greenroom_actors.schedulers.generation import adapters as adapter_rules
from serving.live import listening

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

SAMPLING = greedy(5, logprobs=True, ignore_eos=True)
SMALL_BLOCKS = {"tokens_per_block": 4}
SETTINGS = {
    "all": {"target_modules": "all-linear"},
    "default": {"target_modules": None, "r": 8, "lora_alpha": 32},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"up_proj": 37},
        "alpha_pattern": {"k_proj": 1},
    },
    "one layer": {"target_modules": ["gate_proj", "c_fc"], "layers_to_transform": [1], "r": 1},
}


class Tuned:
    """A base model in a folder, and peft's model for each adapter beside it."""

    def __init__(self, family, root):
        self.root, self.base = root, root / "base"
        self.models = {None: build(CONFIGS[family](), self.base)}
        self.folders = {name: root / name for name in SETTINGS}
        for seed, (name, settings) in enumerate(SETTINGS.items()):
            self.models[name] = sweep.adapt(self.models[None], root / name, seed, **settings)

    def check(self, name, prompt, result, tolerance=2e-4):
        rows = sweep.logprobs(self.models[name], prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        expected = rows[range(len(rows)), result.token_ids].tolist()
        assert result.logprobs == pytest.approx(expected, abs=tolerance)
        assert expected == pytest.approx(rows.max(-1).values.tolist(), abs=2 * tolerance)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Tuned("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def spare(llama, tmp_path):
    return shutil.copytree(llama.folders["all"], tmp_path / "spare")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"backend": "native", "threads": 2}),
        ("llama", {"backend": "torch"}),
        ("llama", {"speculative": gr.Lookahead(adaptive=False, ngram=3)}),
        ("mistral", {"backend": "native"}),
        ("gpt2", {"backend": "native"}),
    ],
)
async def test_adapters_and_the_base_share_steps_and_equal_peft(family, options, llama, tmp_path):
    tuned = llama if family == "llama" else Tuned(family, tmp_path)
    names, texts = [*tuned.models] * 3, prompts(*[30, 1, 7] * 5)
    options |= {"adapters": tuned.folders, "max_num_tokens": 48, "cache": SMALL_BLOCKS}
    async with loaded(tuned.base, **options) as (engine, llm):
        calls = (llm.generate(text, SAMPLING, adapter=name) for text, name in zip(texts, names))
        results = await asyncio.gather(*calls)
        assert max(engine.stats().models["m"].batch_sizes) > len(tuned.models)
    for name, text, result in zip(names, texts, results):
        tuned.check(name, text, result)


async def test_an_adapter_serves_beams_scores_streams_and_a_draft_model(llama):
    (prompt,), model = prompts(9), llama.models["all"].get_base_model()
    drafts = gr.DraftModel(llama.base, adaptive=False)
    async with loaded(llama.base, adapters=llama.folders, speculative=drafts) as (_, llm):
        llama.check("all", prompt, await llm.generate(prompt, SAMPLING, adapter="all"))
        own = {"adapter": "all", "speculative": False}
        result = await llm.generate(prompt, greedy(4, beam_width=3), **own)
        assert [beam.token_ids for beam in result.beams] == generate(model, prompt, 4, 3)
        result = await llm.generate(prompt, greedy(1, prompt_logprobs=True), **own)
        expected = sweep.logprobs(model, prompt)[range(8), prompt[1:]].tolist()
        assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=2e-4)
        async with llm.stream(prompt, greedy(4), **own) as deltas:
            tokens = [token async for delta in deltas for token in delta.token_ids]
        assert [tokens] == generate(model, prompt, 4)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
async def test_an_adapter_applies_over_narrower_weights(llama, options):
    (prompt,), sampling = prompts(20), greedy(1, prompt_logprobs=True)
    async with loaded(llama.base, adapters=llama.folders, **options) as (_, llm):
        scores = (await llm.generate(prompt, sampling, adapter="all")).prompt_logprobs[1:]
    own, base = (
        (sweep.logprobs(llama.models[name], prompt)[range(19), prompt[1:]] - torch.tensor(scores))
        for name in ("all", None)
    )
    assert own.abs().mean() < base.abs().mean() / 5


async def test_cached_blocks_belong_to_weights_and_not_to_names(llama, spare):
    (prompt,) = prompts(17)
    async with loaded(llama.base, cache=SMALL_BLOCKS) as (_, llm):

        async def cached(name, weights):
            result = await llm.generate(prompt, SAMPLING, adapter=name)
            llama.check(weights, prompt, result)
            return result.usage.cached_tokens

        await llm.load_adapter("sql", spare)
        assert [await cached(None, None), await cached("sql", "all")] == [0, 0]
        assert await cached("sql", "all") == 16
        shutil.copytree(llama.folders["patterns"], spare, dirs_exist_ok=True)
        assert await cached("sql", "all") == 16  # The files are no longer read.
        await llm.load_adapter("sql", spare)
        assert await cached("sql", "patterns") == 0
        await llm.load_adapter("other", llama.folders["all"])
        assert [await cached("other", "all"), await cached(None, None)] == [16, 16]


async def test_another_scale_is_another_adapter(llama, spare):
    (prompt,) = prompts(17)
    edit(spare, lora_alpha=6)
    adapters = {"five": llama.folders["all"], "six": spare}
    async with loaded(llama.base, adapters=adapters, cache=SMALL_BLOCKS) as (_, llm):
        for name in adapters:
            assert (await llm.generate(prompt, SAMPLING, adapter=name)).usage.cached_tokens == 0


async def test_requests_keep_an_adapter_that_is_replaced_or_unloaded(llama):
    (prompt,), long = prompts(6), greedy(60, logprobs=True, ignore_eos=True)
    async with gr.Engine() as engine:
        model = gr.LLM(llama.base, adapters={"sql": llama.folders["all"]}, max_batch_size=1)
        llm = await engine.load("m", model, gr.ModelConfig(stream_window=2))
        async with llm.stream(prompt, long, adapter="sql") as deltas:  # It stalls, unread.
            waiting = asyncio.ensure_future(llm.generate(prompt, SAMPLING, adapter="sql"))
            await llm.load_adapter("sql", llama.folders["default"])
            later = asyncio.ensure_future(llm.generate(prompt, SAMPLING, adapter="sql"))
            await asyncio.sleep(0)
            await llm.unload_adapter("sql")
            assert llm.adapters == [] and not later.done()
            with pytest.raises(gr.InvalidRequest, match=r"no adapter named 'sql'. It has none"):
                await llm.generate(prompt, SAMPLING, adapter="sql")
            *_, last = [delta async for delta in deltas]
        llama.check("all", prompt, last.beams[0])
        llama.check("all", prompt, await waiting)
        llama.check("default", prompt, await later)


async def test_unloaded_weights_are_freed(llama):
    def held():
        gc.collect()
        return [weakref.ref(each) for each in gc.get_objects() if type(each) is LoraWeights]

    before = len(held())
    async with gr.Engine() as engine:
        adapters = dict.fromkeys("ab", llama.folders["all"])
        llm = await engine.load("m", gr.LLM(llama.base, adapters=adapters))
        await llm.generate([5, 6], SAMPLING, adapter="a")
        await llm.unload_adapter("a")
        await llm.generate([5, 6], SAMPLING)
        assert len(held()) == before + 1
        await engine.unload("m")
        assert (len(held()), llm.adapters) == (before, [])
        with pytest.raises(gr.Unavailable):
            await llm.load_adapter("a", llama.folders["all"])


async def test_a_preempted_request_resumes_with_its_adapter(llama):
    texts, names = prompts(14, 14), ["all", "patterns"]
    cache, sampling = SMALL_BLOCKS | {"max_tokens": 36}, greedy(12, logprobs=True, ignore_eos=True)
    async with loaded(llama.base, adapters=llama.folders, cache=cache) as (engine, llm):
        calls = (llm.generate(text, sampling, adapter=name) for text, name in zip(texts, names))
        for name, text, result in zip(names, texts, await asyncio.gather(*calls)):
            llama.check(name, text, result)
        assert report(engine).preemptions


async def test_a_hand_over_needs_the_same_weights_under_its_name(llama):
    (prompt,), adapters = prompts(11), {"sql": llama.folders["all"]}
    async with (
        loaded(llama.base, adapters=adapters) as (_, first),
        loaded(llama.base) as (_, second),
    ):
        handover = await first.prefill(prompt, SAMPLING, adapter="sql")
        with pytest.raises(gr.InvalidRequest, match="no adapter named 'sql'"):
            await second.generate(handover)
        await second.load_adapter("sql", llama.folders["default"])
        with pytest.raises(gr.InvalidRequest, match=r"differs in its weights.*with the adapter"):
            await second.generate(handover)
        await second.load_adapter("sql", llama.folders["all"])
        llama.check("all", prompt, await second.generate(handover))
        with pytest.raises(gr.InvalidRequest, match="holds its whole request"):
            await second.generate(handover, adapter="sql")


@pytest.mark.parametrize("backend", ["native", "torch"])
async def test_an_adapter_that_overflows_fails_alone(llama, spare, backend):
    rewrite(spare, lambda weights: {name: w * 1e30 for name, w in weights.items()})
    (prompt,), adapters = prompts(5), llama.folders | {"huge": spare}
    async with loaded(llama.base, adapters=adapters, backend=backend) as (_, llm):
        calls = (llm.generate(prompt, SAMPLING, adapter=name) for name in ("all", "huge", None))
        first, failed, last = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failed, gr.ModelError)
    llama.check("all", prompt, first)
    llama.check(None, prompt, last)


def save_tokenizer(folder, template, words=VOCABULARY):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    own = tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=template)
    own.save_pretrained(folder)


async def test_an_adapters_own_chat_template_is_used(llama, spare, tmp_path):
    base = shutil.copytree(llama.base, tmp_path / "base")
    save_tokenizer(base, "w7 {{ messages[0].content }}")
    save_tokenizer(spare, "w8 {{ messages[0].content }} w9")
    chat = [{"role": "user", "content": "w30"}]
    async with loaded(base, adapters={"own": spare, "plain": llama.folders["all"]}) as (_, llm):
        llama.check("all", [8, 30, 9], await llm.generate(chat, SAMPLING, adapter="own"))
        llama.check("all", [7, 30], await llm.generate(chat, SAMPLING, adapter="plain"))
        handover = await llm.prefill(chat, SAMPLING, adapter="own")
        llama.check("all", [8, 30, 9], await llm.generate(handover))
        save_tokenizer(spare, None, VOCABULARY - 1)
        with pytest.raises(gr.ConfigError, match="its tokenizer has other tokens"):
            await llm.load_adapter("own", spare)


async def test_over_http_an_adapter_is_a_model(llama, spare, tmp_path):
    base = shutil.copytree(llama.base, tmp_path / "base")
    save_tokenizer(base, "w7 {{ messages[0].content }}")
    save_tokenizer(spare, "w8 {{ messages[0].content }}")
    chat, adapters = [{"role": "user", "content": "w30"}], {"sql": spare}
    async with (
        loaded(base, adapters=adapters) as (engine, llm),
        listening(gr.inference_app(engine)) as address,
        openai.AsyncOpenAI(base_url=f"http://{address}/v1", api_key="k", max_retries=0) as client,
    ):

        async def names():
            return [(card.id, getattr(card, "parent", None)) async for card in client.models.list()]

        async def complete(model):
            options = {"max_tokens": 5, "temperature": 0, "logprobs": 0}
            reply = await client.completions.create(model=model, prompt=[8, 30], **options)
            assert reply.model == model
            return pytest.approx(reply.choices[0].logprobs.token_logprobs, abs=2e-4)

        tuned = await llm.generate([8, 30], SAMPLING, adapter="sql")
        llama.check("all", [8, 30], tuned)
        assert tuned.logprobs == await complete("sql")
        assert tuned.logprobs != await complete("m")
        options = {"model": "sql", "temperature": 0}
        chunks = await client.chat.completions.create(
            messages=chat, max_tokens=5, stream=True, **options
        )
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        response = await client.responses.create(input="w30", max_output_tokens=5, **options)
        assert text == response.output_text == tuned.text.strip()
        asked = {"body": {"model": "sql", "messages": chat}, "cast_to": object}
        assert (await client.post(f"http://{address}/tokenize", **asked))["tokens"] == [8, 30]
        assert await names() == [("m", None), ("sql", "m")]
        with pytest.raises(openai.NotFoundError, match=r"Their adapters are \['sql'\]"):
            await complete("legal")

        await engine.load("n", gr.LLM(base, adapters=dict.fromkeys(["sql", "m"], spare)))
        assert (await names())[2:] == [("m:sql", "m"), ("n:m", "n"), ("n:sql", "n")]
        with pytest.raises(openai.BadRequestError, match="'m:sql' or 'n:sql'"):
            await complete("sql")
        assert tuned.logprobs == await complete("n:m")
        assert tuned.logprobs != await complete("m")


def edit(folder, **fields):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def rewrite(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(change({name: w.clone() for name, w in load_file(file).items()}), file)


async def test_what_cannot_be_applied_is_refused_by_name_and_changes_nothing(llama, tmp_path):
    def made(**settings):
        return lambda folder: sweep.adapt(llama.models[None], folder, **settings)

    weights = "adapter_model.safetensors"
    faults = {
        "use_dora=True": made(use_dora=True),
        "modules_to_save=": made(modules_to_save=["model.norm"]),
        "bias='all'": made(bias="all"),
        "changes lm_head": made(target_modules=["lm_head"]),
        "embed_tokens": made(target_modules=["embed_tokens"]),
        "pissa": lambda f: edit(f, init_lora_weights="pissa"),
        "alora_invocation_tokens": lambda f: edit(f, alora_invocation_tokens=[5]),
        "peft_type is IA3": lambda f: edit(f, peft_type="IA3"),
        "size mismatch": lambda f: edit(f, r=4),
        "does not fit.*c_attn": lambda f: edit(f, target_modules=["c_attn"]),
        "does not fit.*, at": lambda f: edit(f, target_modules=["q_proj"]),
        "are missing, or": lambda f: rewrite(f, lambda w: dict(list(w.items())[1:])),
        "not finite": lambda f: rewrite(f, lambda w: {name: w[name] / 0 for name in w}),
        "cut off": lambda f: (f / weights).write_bytes((f / weights).read_bytes()[:-9]),
        "weights are missing": lambda f: (f / weights).unlink(),
        "could not read": lambda f: (f / "adapter_config.json").write_text("{"),
        "no adapter_config.json": shutil.rmtree,
    }
    async with loaded(llama.base, adapters={"sql": llama.folders["default"]}) as (_, llm):
        for number, (message, damage) in enumerate(faults.items()):
            damage(folder := shutil.copytree(llama.folders["all"], tmp_path / str(number)))
            with pytest.raises(gr.ConfigError, match=message):
                await llm.load_adapter("sql", folder)
        llama.check("default", [5, 6], await llm.generate([5, 6], SAMPLING, adapter="sql"))


async def test_ranks_and_encoders_refuse_adapters(llama, tmp_path):
    build(CONFIGS["t5"](), tmp_path)
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="split by tensor_parallel"):
            await engine.load("m", gr.LLM(llama.base, adapters=llama.folders, tensor_parallel=2))
        with pytest.raises(gr.ConfigError, match="has an encoder"):
            await engine.load("m", gr.LLM(tmp_path, adapters=llama.folders))


def test_names_and_their_number_are_checked(llama, monkeypatch):
    monkeypatch.setattr(adapter_rules, "MAX_ADAPTERS", 1)
    folder = llama.folders["all"]
    for adapters in [folder], {"": folder}, {"a\n": folder}, {"a": 3}, {"a": folder, "b": folder}:
        with pytest.raises(gr.ConfigError, match=r"(?i)adapter"):
            gr.LLM(llama.base, adapters=adapters)
    with gr.Engine().sync as engine:
        llm = engine.load("m", gr.LLM(llama.base, adapters={"a": folder}))
        llm.load_adapter("a", folder)
        with pytest.raises(gr.ConfigError, match="2 adapters, and a model may have 1"):
            llm.load_adapter("b", folder)
        with pytest.raises(gr.ConfigError, match=r"no adapter 'b'. It has \['a'\]"):
            llm.unload_adapter("b")
        with pytest.raises(gr.InvalidRequest, match=r"named \['a'\]. It has 'a'"):
            llm.generate([5], adapter=["a"])

"""How an encoder's calls are admitted, batched, cut and ended."""

import asyncio
import threading

import numpy as np
import pytest

import greenroom as gr
from encoders.checkpoints import MAX_TOKENS, TEXTS, classifier, loaded, text, transformer
from greenroom.backends.encoder.model import EncoderModel
from greenroom.backends.encoder.validator import TextValidator

ONE_INSTANCE = [gr.InstanceGroup()]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return transformer(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """With another tokenizer and another width."""
    folder = tmp_path_factory.mktemp("other")
    return transformer(folder, "roberta", tokenizing={"model_max_length": 9}, hidden_size=24)


class Gate:
    """Holds a method's first call, on its thread, until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self._open = [], threading.Event()
        method = getattr(owner, name)

        def held(this, argument):
            self.calls.append((threading.current_thread().name, argument))
            assert self._open.wait(30)
            return method(this, argument)

        monkeypatch.setattr(owner, name, held)

    def open(self):
        self._open.set()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def test_a_list_a_crowd_and_a_map_give_the_same_vectors(bert):
    async def source():
        for item in TEXTS:
            yield item

    async with loaded(gr.Embedder(bert, dtype="float32")) as model:
        listed = await model.embed(iter(TEXTS))
        for vectors in (
            await asyncio.gather(*map(model.embed, TEXTS)),
            [vector async for vector in model.map(TEXTS)],
            [vector async for vector in model.map(source())],
            await asyncio.to_thread(model.sync.embed, TEXTS),
            await asyncio.to_thread(lambda: list(model.sync.map(TEXTS))),
        ):
            np.testing.assert_allclose(vectors, listed, atol=1e-5)


async def test_an_empty_list_gives_an_empty_result(bert, tmp_path):
    async with gr.Engine() as engine:
        embedder = await engine.load("e", gr.Embedder(bert))
        reranker = await engine.load("r", gr.Reranker(classifier(tmp_path)))
        labeller = await engine.load("c", gr.Classifier(tmp_path))
        assert (await embedder.embed([], dimensions=7)).shape == (0, 7)
        assert (await reranker.score("red", [])).shape == (0,)
        assert await labeller.classify([]) == []
        with pytest.raises(gr.InvalidRequest, match="documents must be a list of strings, not str"):
            await reranker.score("red", "green")
        with pytest.raises(gr.InvalidRequest, match="Text 1 of the list must be a string, not int"):
            await reranker.score("red", ["green", 3])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "texts must be a list of strings, not NoneType"),
        (b"red", {}, "not bytes"),
        ([*TEXTS * 9, [1, 2]], {}, "Text 90 of the list must be a string, not list"),
        (["red", "\ud800"], {}, "lone surrogate"),
        ("red", {"prompt": "question"}, r"prompts, \['query', 'document'\], not 'question'"),
        ("red", {"dimensions": 49}, "from 1 to 48, not 49"),
        ("red", {"truncate": "middle"}, "truncate must be"),
        (TEXTS, {"truncate": False}, "Text 8 of the list has more than the 48 tokens"),
    ],
)
async def test_a_bad_call_gets_a_clear_error_and_fails_alone(bert, texts, options, message):
    async with gr.Engine() as engine:
        model = await engine.load("model", gr.Embedder(bert))
        good, bad, _ = await asyncio.gather(
            model.embed("red"),
            model.embed(texts, **options),
            model.embed("a"),
            return_exceptions=True,
        )
        with pytest.raises(gr.InvalidRequest, match=message):
            raise bad
        assert good.shape == (48,)
        stats = engine.stats().models["model"]
        assert (stats.pending, stats.running, stats.pending_bytes) == (0, 0, 0)


async def test_tokens_and_cuts_are_counted(bert):
    async with gr.Engine() as engine:
        model = await engine.load("model", gr.Embedder(bert, dtype="float32"))
        usage = await model.embed_with_usage([text(3), text(46), text(47)], request_id="mine")
        assert (usage.tokens, usage.truncated, usage.request_id) == (5 + 2 * MAX_TOKENS, 1, "mine")
        assert engine.stats().models["model"].truncated == 1
        assert "mine" in str(engine.explain("mine"))
        end = await model.embed(f"{text(500)} {text(46)}", truncate="left")
        np.testing.assert_allclose(end, usage.result[1], atol=1e-5)


async def test_batches_are_packed_to_the_token_budget_in_order_of_priority(bert, monkeypatch):
    batching = gr.DynamicBatching(priority_levels=2, group_by_length=False)
    config = gr.ModelConfig(dynamic_batching=batching, instance_group=ONE_INSTANCE)
    gate = Gate(monkeypatch, EncoderModel, "execute")
    async with gr.Engine() as engine:
        model = await engine.load("model", gr.Embedder(bert, max_num_tokens=30), config)
        calls = [asyncio.create_task(model.embed(text(1)))]
        await until(lambda: gate.calls)
        for words, priority in (8, 2), (40, 2), (3, 2), (20, 2), (2, 2), (13, 1):
            calls.append(asyncio.create_task(model.embed(text(words), priority=priority)))
        calls.append(asyncio.create_task(model.embed("red " * 99, truncate=False)))
        await asyncio.wait(calls[-1:])  # Texts are tokenised in order, so the rest are queued.
        assert calls.pop().exception()
        gate.open()
        await asyncio.gather(*calls)
    batches = [batch["counts"][:, 0].tolist() for _, batch in gate.calls]
    assert batches == [[3], [15, 10], [42], [5, 22], [4]]
    assert [len(batch["input_ids"]) for _, batch in gate.calls] == list(map(sum, batches))


async def test_a_text_being_tokenised_is_explained_limited_cancelled_and_drained(bert, monkeypatch):
    gate = Gate(monkeypatch, TextValidator, "tokenize")
    limit = gr.DynamicBatching(default_queue_policy=gr.QueuePolicy(max_queue_size=2))
    async with gr.Engine() as engine:
        model = await engine.load(
            "model", gr.Embedder(bert), gr.ModelConfig(dynamic_batching=limit)
        )
        kept, dropped = (asyncio.create_task(model.embed("red", request_id=i)) for i in (1, 2))
        await until(lambda: gate.calls)
        assert "tokenizer" in gate.calls[0][0]
        assert "its text was read" in str(engine.explain(1))
        with pytest.raises(gr.QueueFull):
            await model.embed("red")
        dropped.cancel()
        await asyncio.wait([dropped])
        with pytest.raises(gr.QueueTimeout):
            await model.embed("red", queue_timeout=0.001)
        asyncio.get_running_loop().call_later(0.01, gate.open)
    assert (await kept).shape == (48,)


async def test_a_list_is_fewer_requests_than_texts_and_may_be_longer_than_the_queue(bert):
    limit = gr.DynamicBatching(default_queue_policy=gr.QueuePolicy(max_queue_size=2))
    async with gr.Engine() as engine:
        model = await engine.load(
            "model", gr.Embedder(bert), gr.ModelConfig(dynamic_batching=limit)
        )
        vectors = await model.embed(TEXTS * 20)
        np.testing.assert_allclose(vectors, np.tile(vectors[: len(TEXTS)], (20, 1)), atol=1e-5)
        stats = engine.stats().models["model"]
        assert stats.rows == len(vectors) > 4 * stats.succeeded


async def test_the_cache_answers_each_text_whatever_list_it_comes_in(bert):
    async with gr.Engine() as engine:
        config = gr.ModelConfig(response_cache=gr.ResponseCache())
        model = await engine.load("model", gr.Embedder(bert), config)
        first = await model.embed_with_usage(TEXTS)
        again = await model.embed_with_usage(TEXTS[::-1], dimensions=8)
        np.testing.assert_array_equal(again.result, first.result[::-1, :8])
        assert again.tokens == first.tokens
        assert engine.stats().models["model"].cache_hits == len(TEXTS)
        refused = (model.embed(TEXTS[-1], truncate=False) for _ in range(3))
        for error in await asyncio.gather(*refused, return_exceptions=True):
            assert isinstance(error, gr.InvalidRequest)


@pytest.mark.parametrize(("queue_size", "width"), [(0, 48), (2, 24)])
async def test_one_load_answers_a_whole_list(bert, other, monkeypatch, queue_size, width):
    """The old load if the list was admitted at once, and otherwise the new one."""
    limit = gr.DynamicBatching(default_queue_policy=gr.QueuePolicy(max_queue_size=queue_size))
    gate = Gate(monkeypatch, TextValidator, "tokenize")
    async with gr.Engine() as engine:
        model = await engine.load(
            "model", gr.Embedder(bert), gr.ModelConfig(dynamic_batching=limit)
        )
        call = asyncio.create_task(model.embed(TEXTS * 10))
        await engine.load("model", gr.Embedder(other))
        gate.open()
        vectors = await call
        assert vectors.shape == (100, width)
        np.testing.assert_allclose(vectors[:10], vectors[-10:], atol=1e-5)
        assert (await model.embed("red")).shape == (24,)


async def test_a_latency_target_learns_from_tokens(bert):
    config = gr.ModelConfig(dynamic_batching=gr.DynamicBatching(latency_target=60))
    async with gr.Engine() as engine:
        model = await engine.load("model", gr.Embedder(bert), config)
        for _ in range(3):
            assert len(await asyncio.gather(*map(model.embed, TEXTS))) == len(TEXTS)
        assert engine.stats().models["model"].padding_share == 0


async def test_a_worker_process_gives_the_same_vectors(bert):
    config = gr.ModelConfig(instance_group=[gr.InstanceGroup(placement=gr.WorkerProcess())])
    async with gr.Engine() as engine:
        here = await engine.load("here", gr.Embedder(bert))
        there = await engine.load("there", gr.Embedder(bert), config)
        np.testing.assert_allclose(await there.embed(TEXTS), await here.embed(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"dtype": "int4"}, None, "dtype must be one of"),
        ({"max_seq_len": 201}, None, "reads at most 200 tokens"),
        ({"max_seq_len": 2}, None, "leaves no room"),
        ({}, gr.ModelConfig(max_batch_size=4), "max_batch_size does not apply"),
        ({}, gr.ModelConfig(dynamic_batching=False), "always batched"),
    ],
)
async def test_a_wrong_option_is_refused(bert, options, config, message):
    with pytest.raises(gr.ConfigError, match=message):
        async with loaded(gr.Embedder(bert, **options), config):
            pass

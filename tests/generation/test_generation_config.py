"""What a caller leaves unset comes from the checkpoint, as it does in transformers."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers as tf

import greenroom as gr
from generation import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:At least one mel")

PROMPTS = tiny.prompts(7, 12, 3)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model likes a few tokens, its end id among them, so that every rule has work to do."""
    made = {}
    for family in "bart", "llama":
        config = tiny.CONFIGS[family]()
        config.tie_word_embeddings = False
        model = tiny.build(config, folder := tmp_path_factory.mktemp(family))
        model.lm_head.weight[[2, 20, 21, 22, 23]] *= 3
        if family == "bart":
            model.final_logits_bias[0, [2, 20, 21, 22, 23]] += 3
        model.save_pretrained(folder)
        made[family] = folder
    return made


def configure(folder, **settings):
    base = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(base | settings))
    return folder


def expected(folder, prompts=PROMPTS, **options):
    seq2seq = tf.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = tf.AutoModelForSeq2SeqLM if seq2seq else tf.AutoModelForCausalLM
    model = auto.from_pretrained(folder)
    return [
        model.generate(torch.tensor([ids]), **options)[0, 1 if seq2seq else len(ids) :].tolist()
        for ids in prompts
    ]


async def generated(llm, sampling=None, **options):
    results = await asyncio.gather(*(llm.generate(ids, sampling, **options) for ids in PROMPTS))
    return [result.token_ids for result in results]


SUMMARISER = {
    "num_beams": 3,
    "no_repeat_ngram_size": 2,
    "length_penalty": 2.0,
    "early_stopping": True,
    "min_length": 6,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 2,
}
GREEDY, BEAMS = {"do_sample": False}, {"num_beams": 3, "length_penalty": 2.0}


@pytest.mark.parametrize(
    ("family", "before", "change"),
    [
        ("bart", {}, SUMMARISER),
        ("bart", {}, {"no_repeat_ngram_size": 1}),
        ("bart", {"min_length": 30}, {"forced_eos_token_id": 2}),
        ("bart", {"forced_bos_token_id": 0}, {"begin_suppress_tokens": list(range(2, 100))}),
        ("bart", {}, {"suppress_tokens": [2, 20, 21], "encoder_no_repeat_ngram_size": 1}),
        ("llama", BEAMS, {"early_stopping": True, "length_penalty": 0.5}),
        ("llama", BEAMS, {"early_stopping": "never", "repetition_penalty": 3.0}),
        ("llama", BEAMS | {"suppress_tokens": [20, 21, 22]}, {"renormalize_logits": True}),
        ("llama", GREEDY, {"sequence_bias": [[[20], 50.0], [[20, 20], -99.0], [[7], 9.0]]}),
        ("llama", GREEDY | {"sequence_bias": [[[20], 50.0]]}, {"bad_words_ids": [[20, 20], [2]]}),
        ("llama", GREEDY, {"sequence_bias": [[[2], 50.0]], "min_new_tokens": 4}),
        ("llama", GREEDY, {"max_new_tokens": 2}),
        ("llama", GREEDY, {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0}),
    ],
)
async def test_the_default_output_is_that_of_transformers(folders, family, before, change):
    without = expected(configure(folders[family], max_length=20, **before))
    folder = configure(folders[family], max_length=20, **before | change)
    assert (wanted := expected(folder)) != without
    async with tiny.loaded(folder) as (_, llm):
        assert await generated(llm) == wanted


async def test_a_callers_setting_wins_and_the_rest_still_apply(folders):
    folder = configure(folders["bart"], max_length=20, **SUMMARISER)
    async with tiny.loaded(folder) as (_, llm):
        asked = gr.Sampling(beam_width=1, max_new_tokens=4, no_repeat_ngram_size=0)
        wanted = expected(folder, num_beams=1, max_new_tokens=4, no_repeat_ngram_size=0)
        assert await generated(llm, asked) == wanted
        assert (await llm.generate(PROMPTS[0], asked)).finish_reason == "length"
        assert await generated(llm, gr.Sampling(temperature=0, seed=1)) == expected(folder)
        # Asking for a cut asks for sampling, which takes the place of the beams.
        assert await generated(llm, gr.Sampling(top_k=1)) == expected(folder, num_beams=1)
        for ids, whole in zip(PROMPTS, expected(folder)):
            assert (await llm.generate(await llm.prefill(ids))).token_ids == whole


async def test_without_the_generation_config_the_settings_are_neutral(folders):
    neutral = gr.Sampling(seed=3, max_new_tokens=12, use_generation_config=False)
    async with tiny.loaded(configure(folders["llama"])) as (_, llm):
        plain = await generated(llm, neutral)
        assert plain == await generated(llm, gr.Sampling(seed=3, max_new_tokens=12))
        assert plain != await generated(llm, gr.Sampling(max_new_tokens=12, temperature=0))
        handover = await llm.prefill(PROMPTS[0])
    folder = configure(folders["llama"], num_beams=2, repetition_penalty=5.0, max_time=1.0)
    async with tiny.loaded(folder) as (_, llm):
        assert await generated(llm, neutral) == plain
        with pytest.raises(gr.InvalidRequest, match="differs in its generation config"):
            await llm.generate(handover)


async def test_config_json_stands_in_but_for_the_fallbacks_of_transformers(tmp_path):
    tiny.build(tiny.CONFIGS["bart"](), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    fields = {"forced_bos_token_id": 7, "suppress_tokens": [2], "max_length": 20}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    async with tiny.loaded(tmp_path, max_seq_len=30) as (_, llm):
        assert await generated(llm) == expected(tmp_path, max_length=30)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"do_sample": True, "typical_p": 0.5, "guidance_scale": 2}, "guidance_scale, typical_p"),
        ({"do_sample": True, "num_beams": 2}, "do_sample together with num_beams"),
        ({"max_length": 5}, "max_length=5"),
        ({"num_beams": 9}, r"9 \(the checkpoint's num_beams\).*max_beam_width=8"),
    ],
)
async def test_a_setting_that_cannot_be_applied_is_refused_by_name(folders, settings, named):
    async with tiny.loaded(configure(folders["llama"], **settings)) as (_, llm):
        with pytest.raises(gr.InvalidRequest, match=named):
            await llm.generate(PROMPTS[0])


@pytest.mark.parametrize("text", ['{"top_p": 7}', '{"bad_words_ids": [[999]]}', '{"top_k": 1,}'])
async def test_a_wrong_generation_config_fails_the_load(folders, text):
    (folders["llama"] / "generation_config.json").write_text(text)
    with pytest.raises(gr.ConfigError, match=r"generation config|bad_words_ids"):
        async with tiny.loaded(folders["llama"]):
            pass


class TestWhisper:
    START, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 200, 205, 206, 207
    SOUNDS = 4 * np.random.default_rng(0).normal(size=(6, 8, 1)).repeat(20, 2).astype(np.float32)

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("whisper")
        sizes = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_mel_bins": 8}
        sizes |= {"max_source_positions": 10, "max_target_positions": 16, "vocab_size": 211}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        config = tf.WhisperConfig(**sizes, **ids, decoder_start_token_id=cls.START)
        model = tiny.build(config, folder, tf.WhisperForConditionalGeneration)
        for layer in model.model.decoder.layers:  # So that the sound and the prompt both count.
            layer.encoder_attn.out_proj.weight *= 4
            layer.self_attn.out_proj.weight *= 16
        model.save_pretrained(folder)
        extractor = tf.WhisperFeatureExtractor(8, sampling_rate=3200, chunk_length=1, n_fft=160)
        extractor.save_pretrained(folder)
        return folder

    def configure(self, folder, **settings):
        return configure(
            folder,
            decoder_start_token_id=self.START,
            lang_to_id={"<|en|>": 201, "<|es|>": 202, "<|fr|>": 203, "<|de|>": 204},
            task_to_id={"translate": self.TRANSLATE, "transcribe": self.TRANSCRIBE},
            no_timestamps_token_id=self.NO_TIMESTAMPS,
            is_multilingual=True,
            suppress_tokens=[2, *range(200, 211)],
            max_length=6,
            **settings,
        )

    def expected(self, folder, **options):
        model = tf.WhisperForConditionalGeneration.from_pretrained(folder)
        sounds = torch.from_numpy(self.SOUNDS)
        assert len(set(model.detect_language(sounds).tolist())) > 1
        return [model.generate(sound[None], **options)[0].tolist() for sound in sounds]

    async def generated(self, llm, sampling=None, **options):
        calls = (llm.generate(sound, sampling, **options) for sound in self.SOUNDS)
        return [result.token_ids for result in await asyncio.gather(*calls)]

    @pytest.mark.parametrize(
        "settings",
        [
            {"forced_decoder_ids": [[1, 203], [2, TRANSLATE], [3, NO_TIMESTAMPS]]},
            {"language": "spanish"},
            {"task": "translate"},
            {"num_beams": 2},
        ],
    )
    async def test_the_language_is_the_checkpoints_or_else_detected(self, folder, settings):
        async with tiny.loaded(self.configure(folder, **settings)) as (_, llm):
            assert await self.generated(llm) == self.expected(folder)

    async def test_detecting_goes_with_everything_else(self, folder):
        self.configure(folder, forced_decoder_ids=[[1, None], [2, self.TRANSCRIBE]])
        wanted = self.expected(folder)
        async with tiny.loaded(folder, cache={"tokens_per_block": 2}) as (_, llm):
            assert await self.generated(llm) == wanted
            assert await self.generated(llm, speculative=gr.Lookahead(adaptive=False)) == wanted
            drafted = await llm.generate(
                self.SOUNDS[0], speculative=gr.Draft(wanted[0], adaptive=False)
            )
            handed_over = await llm.generate(await llm.prefill(self.SOUNDS[0]))
            assert drafted.token_ids == handed_over.token_ids == wanted[0]
            async with llm.stream(self.SOUNDS[0]) as chunks:
                assert [c.token_ids async for c in chunks] == [[token] for token in wanted[0]]
            for options in {"language": "en"}, {"language": "French", "task": "translate"}:
                asked = await self.generated(llm, gr.Sampling(**options))
                assert asked == self.expected(folder, **options) != wanted
            with pytest.raises(gr.InvalidRequest, match="no language 'xx'"):
                await llm.generate(self.SOUNDS[0], gr.Sampling(language="xx"))

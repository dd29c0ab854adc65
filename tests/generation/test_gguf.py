"""GGUF files, against transformers' own reading of them and the models they were written from."""

import asyncio
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from gguf import GGMLQuantizationType as Kind
from gguf import dequantize, quantize

import greenroom as gr
from generation.scripted import greedy
from generation.sweep import adapt
from generation.tiny import LLAMA, VOCABULARY, build, generate, loaded, prompts
from greenroom.backends.hf.checkpoint import read_checkpoint
from greenroom.backends.hf.gguf.file import read_gguf

write_gguf = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/to_gguf.py"))["write_gguf"]

SIZES = LLAMA | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def tokenizer():
    words = ["<pad>", "<s>", "</s>", "Ġ", "ĠĠ", "12", "ab", *map(chr, range(33, 127))]
    words += [f"word{n}" for n in range(VOCABULARY - len(words))]
    return tf.GPT2Tokenizer(
        vocab={word: n for n, word in enumerate(words)},
        merges=[("Ġ", "Ġ"), ("1", "2")],
        unk_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build(tf.LlamaConfig(**SIZES), tmp_path_factory.mktemp("llama"))


async def check(path, model, **options):
    inputs = prompts(3, 70)
    async with loaded(path, **options) as (_, llm):
        results = await asyncio.gather(*(llm.generate(prompt, greedy(10)) for prompt in inputs))
    assert [[result.token_ids] for result in results] == [generate(model, p, 10) for p in inputs]


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("Q8_0", "native"), ("Q4_0", "native"), ("Q4_0", "torch"), ("F16", "auto")],
)
async def test_a_file_gives_what_transformers_reads_from_it(
    kind, backend, llama, tokenizer, tmp_path
):
    path = write_gguf(tmp_path / "m.GGUF", llama, tokenizer, kind)
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32")
    await check(path, theirs, backend=backend)


@pytest.mark.parametrize(
    ("config", "metadata"),
    [
        (tf.Qwen2Config(**SIZES, tie_word_embeddings=True), {}),
        (tf.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True), {}),
        (
            tf.Qwen3Config(**SIZES, rope_parameters=YARN),
            {"type": "yarn", "factor": 4.0, "original_context_length": 64},
        ),
        (
            tf.LlamaConfig(**SIZES, rope_parameters={"rope_type": "linear", "factor": 2.0}),
            {"type": "linear", "factor": 2.0},
        ),
    ],
)
async def test_biases_head_sizes_and_rotary_scaling_apply(config, metadata, tokenizer, tmp_path):
    model = build(config, tmp_path)
    keys = {f"{config.model_type}.rope.scaling.{key}": value for key, value in metadata.items()}
    await check(write_gguf(tmp_path / "blob", model, tokenizer, "F32", keys), model)


async def test_a_file_takes_adapters(llama, tokenizer, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer, "Q8_0")
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32")
    adapted, (prompt,) = adapt(theirs, tmp_path / "lora").get_base_model(), prompts(9)
    async with loaded(path, adapters={"sql": tmp_path / "lora"}) as (_, llm):
        result = await llm.generate(prompt, greedy(10), adapter="sql")
    assert [result.token_ids] == generate(adapted, prompt, 10) != generate(theirs, prompt, 10)


async def test_llama_3_has_its_rotary_factors_as_a_tensor(llama, tokenizer, tmp_path):
    model = build(tf.LlamaConfig(**SIZES, rope_parameters=LLAMA3), tmp_path)
    factors = llama.model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    tensors = {"rope_freqs.weight": (factors.numpy(), Kind.F32)}
    await check(write_gguf(tmp_path / "m.gguf", model, tokenizer, "F32", tensors=tensors), model)


async def test_a_file_in_parts_loads_from_its_first(llama, tokenizer, tmp_path):
    write_gguf(tmp_path / "m.gguf", llama, tokenizer, "F32", split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    await check(first, llama)
    await refused(second, "one of 2 parts. Name the first")
    second.unlink()
    await refused(first, "00002-of-00002.gguf.* No such file")


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.Q4_0, Kind.Q5_0, Kind.Q4_K, Kind.Q6_K], ids=str)
def test_two_types_keep_their_values_and_others_get_8_bits(kind, llama, tokenizer, tmp_path):
    random = np.random.default_rng(0)
    if size := {Kind.Q4_K: 144, Kind.Q6_K: 210}.get(kind):  # The package cannot make these.
        data = random.integers(0, 60, (5, 2 * size), np.uint8)
    else:
        data = quantize(random.standard_normal((5, 512), np.float32), kind)
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer, tensors={"extra": (data, kind)})
    weight, expected = read_gguf(str(path))[1]["extra"].read(), dequantize(data, kind)
    assert weight.bits == (4 if kind == Kind.Q4_0 else 8)
    step = 0 if kind in (Kind.Q8_0, Kind.Q4_0) else abs(expected).max() / 127
    torch.testing.assert_close(weight.float(), torch.from_numpy(expected), atol=step * 0.6, rtol=0)


@pytest.mark.parametrize(
    ("split", "tokens"),
    [
        ("gpt-2", ["a", "b", "Ġ", "Ġ", "12"]),
        ("smollm", ["a", "b", "ĠĠ", "1", "2"]),
        ("llama-bpe", ["<s>", "ab", "Ġ", "Ġ", "12"]),
    ],
)
def test_text_is_split_as_the_file_says(split, tokens, llama, tokenizer, tmp_path):
    keys = {"tokenizer.ggml.pre": split, "tokenizer.ggml.add_bos_token": None}
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer, metadata=keys)
    ours = read_checkpoint(str(path), "auto", on_cpu=True).tokenizer
    assert ours.encode("ab  12", special_tokens=True) == tokenizer.convert_tokens_to_ids(tokens)
    assert max(ours.encode("<|endoftext|>", special_tokens=False)) < VOCABULARY


@pytest.mark.parametrize(("space", "first"), [(None, "▁ab"), (False, "ab")])
def test_a_sentencepiece_vocabulary(space, first, llama, tokenizer, tmp_path):
    words = ["<unk>", "<s>", "</s>", "▁ab", "ab", "▁", "a", "b"]
    words += [f"word{n}" for n in range(VOCABULARY - len(words))]
    keys = {"model": "llama", "tokens": words, "scores": [-float(n) for n in range(VOCABULARY)]}
    keys |= {"add_space_prefix": space, "merges": None, "pre": None, "add_bos_token": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer, metadata=keys)
    ours = read_checkpoint(str(path), "auto", on_cpu=True).tokenizer
    tokens = ours.encode("ab ab", special_tokens=True)
    assert [words[token] for token in tokens] == ["<s>", first, "▁ab"]
    assert ours.decode(tokens) == "ab ab"


async def test_its_chat_template_sampling_and_end_of_turn_apply(llama, tokenizer, tmp_path):
    chat = [{"role": "user", "content": "Hi!"}]
    (expected,) = generate(llama, tokenizer.encode("<s>Hi!</s><s>"), 6)
    keys = {"tokenizer.ggml.eot_token_id": expected[-1], "general.sampling.top_k": 1}
    async with loaded(write_gguf(tmp_path / "m.gguf", llama, tokenizer, "F32", keys)) as (_, llm):
        result = await llm.generate(chat)
    assert result.token_ids == expected[: expected.index(expected[-1]) + 1]


async def test_a_request_may_name_an_adapter(tokenizer, tmp_path):
    import peft

    base, (prompt,) = build(tf.LlamaConfig(**SIZES), tmp_path / "base"), prompts(20)
    path = write_gguf(tmp_path / "m.gguf", base, tokenizer, "Q4_0")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32")
    plain = generate(base, prompt, 10)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, lora_alpha=64))
    adapted.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    async with loaded(path, adapters={"tuned": tmp_path / "tuned"}) as (_, llm):
        result = await llm.generate(prompt, greedy(10), adapter="tuned")
    assert [result.token_ids] == generate(adapted.merge_and_unload(), prompt, 10) != plain


async def refused(path, message, **options):
    async with gr.Engine() as engine:
        with pytest.raises((gr.ConfigError, gr.ModelError), match=message):
            await engine.load("m", gr.LLM(path, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[:-1000], "cut off at [0-9,]+ of [0-9,]+ bytes"),
        (lambda whole: whole[:1000], "header is cut off or damaged"),
        (lambda whole: whole[:24] + b"\xff" * 8 + whole[32:], "header is cut off or damaged"),
        (lambda whole: b"GGUF\0\0\0\3" + whole[8:], "little-endian"),
        (lambda _: b"", "no GGUF file"),
        (lambda _: b"<!DOCTYPE html>", "no GGUF file, since it starts with b'<!DOCTYP'"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
async def test_a_damaged_or_foreign_file_is_refused(change, message, llama, tokenizer, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer)
    path.write_bytes(change(path.read_bytes()))
    await refused(path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture is 'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "type is 'adapter'"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count to 8"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count to 8"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "scaling is 'longrope'"),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count is None"),
        ({"metadata": {"llama.feed_forward_length": 32}}, r"ffn_gate.weight has the shape \(96"),
        ({"metadata": {"tokenizer.ggml.pre": "other"}}, "tokenizer.ggml.pre is 'other'"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer cannot be read.*rwkv"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"blk.0.gain": (np.ones(4, "f"), Kind.F32)}}, "has the tensor blk.0.gain"),
    ],
)
async def test_what_would_not_be_applied_is_refused(changes, message, llama, tokenizer, tmp_path):
    await refused(write_gguf(tmp_path / "m.gguf", llama, tokenizer, **changes), message)


async def test_it_runs_whole_and_on_a_cpu(llama, tokenizer, tmp_path):
    await refused(tmp_path / "m.gguf", "No such file")
    path = write_gguf(tmp_path / "m.gguf", llama, tokenizer)
    await refused(path, "cannot be split across ranks", tensor_parallel=2)
    with pytest.raises(gr.ConfigError, match="GGUF files are for a CPU"):
        read_checkpoint(str(path), "auto", on_cpu=False)

"""`greenroom train-draft`, and the files that it writes."""

import asyncio
import json
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file

import greenroom as gr
from generation.heads.published import TARGET
from generation.scripted import greedy, report
from generation.tiny import CONFIGS, build, loaded
from greenroom.backends.llm.heads.eagle_network import Eagle3Heads, EagleHeads
from greenroom.backends.llm.heads.files import write_heads
from greenroom.cli.main import main
from greenroom.tools.train_draft.corpus import Writing, write_texts
from greenroom.tools.train_draft.distil import Distiller
from greenroom.tools.train_draft.prompts import read_prompts

OPTIONS = {"medusa": gr.Medusa, "redrafter": gr.ReDrafter, "eagle": gr.Eagle, "eagle3": gr.Eagle}
VERSION_1 = Path(__file__).parent / "version-1"
BRIEF = ["--samples=6", "--max-new-tokens=8", "--epochs=1"]


async def accepted_length(target, speculative, **options):
    prompts = [[start, start + 7, 3] for start in range(0, 36, 3)]
    sampling = greedy(24, ignore_eos=True)
    async with loaded(target, speculative=speculative, **options) as (engine, llm):
        await asyncio.gather(*(llm.generate(prompt, sampling) for prompt in prompts))
        return report(engine).accepted_length


@pytest.mark.parametrize(
    ("kind", "least"), [("medusa", 1.4), ("redrafter", 2.3), ("eagle", 2.3), ("eagle3", 2)]
)
def test_new_heads_and_those_of_format_version_1_draft_well_on_new_prompts(
    kind, least, folder, train
):
    for heads in train(kind), VERSION_1 / kind:
        assert json.loads((heads / "config.json").read_text())["greenroom_format_version"] == 1
        length = asyncio.run(accepted_length(folder, OPTIONS[kind](heads, adaptive=False)))
        assert length > least
    names = [load_file(*heads.glob("*.safetensors")).keys() for heads in (heads, train(kind))]
    assert names[0] == names[1]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", OPTIONS)
async def test_heads_draft_as_well_in_bfloat16(kind, backend, folder):
    speculative = OPTIONS[kind](VERSION_1 / kind, adaptive=False)
    assert await accepted_length(folder, speculative, dtype="bfloat16", backend=backend) > 1.4


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "eagle3"), ("mistral", "eagle")])
def test_other_families_train_and_draft(family, kind, tmp_path, capsys):
    build(CONFIGS[family](), model := tmp_path / "model")
    heads = tmp_path / "new" / "heads"
    assert main(["train-draft", str(model), str(heads), "--kind", kind.upper(), *BRIEF]) == 0
    said = capsys.readouterr()
    assert re.search(r"Writing: 100%.*6/6(.|\n)*Training: 100%", said.err)
    assert f"speculative=gr.Eagle({str(heads)!r})" in said.out
    assert asyncio.run(accepted_length(model, gr.Eagle(heads, adaptive=False))) > 1


def test_a_seed_fixes_the_heads(folder, tmp_path):
    weights = []
    for run, seed in enumerate([1, 1, 2]):
        output = tmp_path / str(run)
        assert main(["train-draft", str(folder), str(output), f"--seed={seed}", *BRIEF]) == 0
        weights.append(load_file(output / "model.safetensors")["fc.weight"].float())
    same, other = (float((weights[0] - weight).abs().mean()) for weight in weights[1:])
    assert same < other / 3  # Not equal, since rounding depends on what shares a step.


async def test_the_recorded_states_are_the_models_own(deep):
    folder, model = deep
    prompt = [9, 8, 7]
    writing = Writing(samples=2, max_new_tokens=6, prompts=[prompt])
    teacher, texts = await write_texts(str(folder), Eagle3Heads, writing, lambda: None)
    assert torch.equal(teacher.head, model.lm_head.weight)
    assert torch.equal(teacher.embedding, model.get_input_embeddings().weight)
    assert len(texts) == 2
    for text in texts:
        assert (text.following[:2].tolist(), text.answer_start) == (prompt[1:], 2)
        tokens = torch.tensor([[prompt[0], *text.following[:-1]]])
        states = model(tokens, output_hidden_states=True).hidden_states
        for found, own in (text.last, states[-1]), (text.features, torch.cat(states[2:5], -1)):
            torch.testing.assert_close(found.float(), own[0], rtol=0.01, atol=0.01)


@pytest.mark.parametrize("chats", [True, False])
async def test_a_model_makes_up_its_prompts_or_is_given_them(chats, tmp_path):
    letters = {chr(code): index for index, code in enumerate(range(32, 127))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "<<{{ messages[0].content }}>>" if chats else None
    tokenizer.save_pretrained(tmp_path)
    build(tf.LlamaConfig(**TARGET | {"vocab_size": 95, "eos_token_id": None}), tmp_path)
    asked = []
    for prompts in (), ["Hello"]:
        writing = Writing(samples=4, max_new_tokens=5, prompts=prompts)
        _, texts = await write_texts(str(tmp_path), EagleHeads, writing, lambda: None)
        asked.append({tokenizer.decode(text.following[: text.answer_start]) for text in texts})
    assert len(asked[0]) == 4
    if chats:  # A text's first token follows no state, so it is not among these.
        assert all(re.fullmatch("<[A-Z].+>>", prompt) for prompt in asked[0])
    assert asked[1] == {"<Hello>>" if chats else "ello"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts_are_read_however_they_were_saved(encoding, newline, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    answered = [*chat, {"role": "assistant", "content": "Hello"}]
    lines = ["Café\u2028?", [4, 5], chat, {"prompt": "Why?"}, {"messages": answered}]
    text = "\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "a.JSONL").write_text(text, encoding, newline=newline)
    assert read_prompts(tmp_path / "a.JSONL") == [*lines[:3], "Why?", chat]
    (tmp_path / "a.txt").write_text("Café? \n\n[4, 5]\n", encoding, newline=newline)
    assert read_prompts(tmp_path / "a.txt") == ["Café?", "[4, 5]"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", None, "a.txt cannot be read"),
        ("a.txt", b" \n", "has no prompts"),
        ("a.txt", "Café".encode("cp1252"), "is not UTF-8"),
        ("a.txt", b"Hello", "Prompt 1 was refused: The model's folder has no tokenizer"),
        ("a.json", b'["Hello"]', "in a .txt or a .jsonl file"),
        ("a.ndjson", b"[3]\nHello", "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "Hello"}', "line 1 must be a string, a list"),
        ("a.jsonl", b"[3]\n[4800]", "Prompt 2 was refused"),
    ],
)
def test_bad_prompts_end_the_command_with_the_cause(name, content, cause, folder, tmp_path, capsys):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    arguments = [str(folder), str(tmp_path / "heads"), f"--prompts={tmp_path / name}", *BRIEF]
    assert main(["train-draft", *arguments]) == 1
    assert cause in capsys.readouterr().err


async def test_a_bad_prompt_is_found_before_any_answer_is_written(folder):
    written = []
    writing = Writing(samples=200, max_new_tokens=4, prompts=[[3]] * 199 + [[3] * 300])
    with pytest.raises(gr.InvalidRequest, match=r"Prompt 200 was refused.*300"):
        await write_texts(str(folder), EagleHeads, writing, lambda: written.append(1))
    assert not written


async def test_too_few_answers_are_refused(folder):
    writing = Writing(samples=3, max_new_tokens=2)
    teacher, texts = await write_texts(str(folder), EagleHeads, writing, lambda: None)
    with pytest.raises(gr.ConfigError, match="wrote 0 answers of 4 tokens or more"):
        Distiller(EagleHeads, teacher, texts, 40, 0)


def test_heads_that_cannot_be_saved_give_the_cause(tmp_path):
    with pytest.raises(gr.ConfigError, match=r"could not be saved in .*gone"):
        write_heads(tmp_path / "gone" / "model.safetensors", {}, {"x": torch.ones(1)})


def test_the_command_overwrites_nothing_and_needs_enough_text(folder, tmp_path, capsys):
    for arguments, cause in (
        ([folder, folder], "is not empty"),
        ([folder, folder / "config.json"], "cannot be written to"),
        ([tmp_path / "absent", tmp_path], "is no folder or Hugging Face model"),
        ([folder, tmp_path, "--samples=1"], "--samples is 1, and must be 2 or more"),
        ([folder, tmp_path, "--max-new-tokens=3"], "is 3, and must be 4 or more"),
        ([folder, tmp_path, "--draft-vocab-size=4"], "is 4, and must be 5 or more"),
    ):
        assert main(["train-draft", *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err

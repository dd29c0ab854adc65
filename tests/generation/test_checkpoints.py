"""What a checkpoint holds is applied, or refused by name: adapters, and weights out of place."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import greenroom as gr
from generation.scripted import greedy
from generation.tiny import CONFIGS, build, loaded, prompts
from greenroom.backends.hf.checkpoint import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(model, folder, **settings):
    """peft's own model, with nothing merged."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.2)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.requires_grad_(False)


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


async def check(reference, folder, **options):
    (prompt,) = prompts(12)
    async with loaded(folder, **options) as (_, llm):
        result = await llm.generate(prompt, greedy(5, logprobs=True, ignore_eos=True))
    logits = reference(input_ids=torch.tensor([prompt + result.token_ids])).logits[0, 11:-1]
    expected = logits.log_softmax(-1).max(-1)
    assert result.token_ids == expected.indices.tolist()
    assert result.logprobs == pytest.approx(expected.values.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "use_dora": True}),
        ("llama", {"target_modules": ["lm_head", "up_proj"], "alpha_pattern": {"up_proj": 1}}),
        ("llama", {"target_modules": ["embed_tokens"], "modules_to_save": ["model.norm"]}),
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
    ],
)
async def test_an_adapter_beside_its_base_equals_peft(family, settings, tmp_path):
    await check(adapt(build(CONFIGS[family](), tmp_path), tmp_path, **settings), tmp_path)


async def test_an_adapter_alone_finds_the_base_that_it_names(tmp_path):
    adapted = adapt(build(CONFIGS["qwen2"](), tmp_path / "base"), tmp_path / "adapter")
    async with gr.Engine() as engine:
        with pytest.raises(gr.ConfigError, match="no base_model_name_or_path"):
            await engine.load("m", gr.LLM(tmp_path / "adapter"))
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    await check(adapted, tmp_path / "adapter")


def test_an_encoders_adapter_may_bring_its_head(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
    config = tf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = tf.BertForSequenceClassification(config)
    model.bert.save_pretrained(tmp_path / "part")
    adapted = adapt(model, tmp_path / "part", task_type="SEQ_CLS")
    loader, ids = "AutoModelForSequenceClassification", torch.tensor([[3, 9, 4]])
    merged = load_model(loader, str(tmp_path), torch.float32, subfolder="part")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"peft_type": "NEW"}, "NEW"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"target_modules": ["q_proj"]}, r"do not match.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, r"do not match.*k_proj"),
        ({"r": 4}, "size mismatch"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(fields, message, tmp_path):
    adapt(build(CONFIGS["llama"](), tmp_path), tmp_path)
    edit(tmp_path / "adapter_config.json", **fields)
    with pytest.raises(gr.ConfigError, match=message):
        load_model("AutoModelForCausalLM", str(tmp_path), torch.float32)


async def test_weights_that_would_be_random_or_dropped_are_refused(tmp_path):
    model = build(CONFIGS["mistral"](), tmp_path / "whole")
    weights, name = load_file(tmp_path / "whole/model.safetensors"), "model.layers.1.mlp.up_proj"

    def variant(folder, changed):
        shutil.copytree(tmp_path / "whole", tmp_path / folder)
        save_file(changed, tmp_path / folder / "model.safetensors", {"format": "pt"})
        return tmp_path / folder

    await check(model, variant("head", weights | {"value_head.weight": torch.ones(1, 72)}))
    edit(variant("packed", weights) / "config.json", quantization_config={"quant_method": "awq"})
    variant("bias", weights | {f"{name}.bias": torch.ones(100)})
    del weights[f"{name}.weight"]
    variant("short", weights)
    async with gr.Engine() as engine:
        for folder, message in [
            ("packed", "quantised with AWQ"),
            ("bias", f"leave out.*{name}.bias"),
            ("short", f"lacks 1 .*{name}.weight"),
        ]:
            with pytest.raises((gr.ConfigError, gr.ModelError), match=message):
                await engine.load("m", gr.LLM(tmp_path / folder))

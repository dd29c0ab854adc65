"""Requests of every kind, and what it means for two results to be the same."""

import asyncio

import numpy as np
import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import greenroom as gr
from generation import tiny
from generation.scripted import greedy

UNEVEN = tiny.LLAMA | {
    "vocab_size": 259,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"enum": ["left", "right"]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
KINDS = [
    greedy(9, logprobs=2),
    greedy(7, beam_width=3),
    gr.Sampling(max_new_tokens=9, seed=4, top_p=0.9, repetition_penalty=1.3, logprobs=True),
]


def save_tokenizer(folder):
    """A token for each byte."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.content }}: {% endfor %}",
    ).save_pretrained(folder)


def mixed_calls():
    return [(prompt, sampling) for prompt in tiny.prompts(21, 1, 12) for sampling in KINDS]


async def generate_all(llm, calls, **options):
    return await asyncio.gather(*(llm.generate(*call, **options) for call in calls))


async def hand_over(prefill, decode, prompt, sampling, **options):
    handover = await prefill.prefill(prompt, sampling, **options)
    return await decode.generate(gr.Handover(handover.data))


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.text, result.token_ids) == (wanted.text, wanted.token_ids)
        assert result.usage.total_tokens == wanted.usage.total_tokens
        for beam, other in zip(result.beams, wanted.beams, strict=True):
            assert (beam.text, beam.token_ids) == (other.text, other.token_ids)
            assert beam.finish_reason == other.finish_reason
            assert beam.logprobs == (other.logprobs and pytest.approx(other.logprobs, abs=2e-3))
            for top, theirs in zip(beam.top_logprobs or (), other.top_logprobs or (), strict=True):
                assert top == pytest.approx(theirs, abs=2e-3)


def exact_model(folder):
    """Weights from arithmetic alone, so that they are the same in every version of PyTorch."""
    config = tiny.LLAMA | {"hidden_size": 16, "head_dim": 4, "num_hidden_layers": 2}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**config)).requires_grad_(False)
    for place, (_, weight) in enumerate(sorted(model.named_parameters())):
        counts = np.arange(weight.numel()) + 1000 * place
        values = (counts**2 * 7919 % 1021 - 510) / 1024 + (weight.ndim == 1)
        weight.copy_(weight.new_tensor(values).view_as(weight))
    model.save_pretrained(folder)

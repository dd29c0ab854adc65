"""A model that says what it is told to, behind a real tokenizer, chat template and grammar."""

from dataclasses import dataclass

import numpy as np
import tokenizers
import torch
import transformers as tf

import greenroom as gr
from generation.scripted import outputs
from greenroom.backends.hf.tokenizer import TransformersTokenizer
from greenroom_actors.schedulers.generation.spec import ModelSpec

MARKERS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
    *("<think>", "</think>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"),
]
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_MISTRAL_ID = "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
# How each family's template writes a call.
CALLS = {
    "hermes": f"<tool_call>\n{_JSON}\n</tool_call>",
    "llama": _JSON.replace('"arguments"', '"parameters"'),
    "mistral": f"{_MISTRAL_ID}[TOOL_CALLS][{_JSON}]",
    "mistral-args": _MISTRAL_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "granite-3": "{{ '' }}",
    "harmony": "{# <|channel|>final<|message|> #}to={{ f.name }} {{ f.arguments | tojson }}",
    "qwen-xml": "<tool_call><function={{ f.name }}><parameter=>{{ f.arguments | tojson }}",
    "unknown": "<tool_call>{name}{{ f.name }}({{ f.arguments | tojson }})",
}
_TURNS = {"harmony": "<|start|>assistant", "qwen-xml": "<|im_start|>assistant\n "}
PLAIN = "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}>"


def template(family, *, opening=""):
    """It reasons between <think> and </think>, unless enable_thinking is false."""
    sign = "Reply with <|tool_call|> followed by a list. " * (family == "granite-3")
    return (
        f"{{% if tools %}}{sign}{{{{ tools | tojson }}}}{{% endif %}}"
        "{% for m in messages %}{{ m.role }}: "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{CALLS[family]}{{% endfor %}};{{% endfor %}}"
        f"{_TURNS.get(family, 'assistant: ')}"
        f"{{% if enable_thinking is false %}}<think></think>{{% else %}}{opening}{{% endif %}}"
    )


def tool(name, strict=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


class Parrot(gr.Model):
    """It prefers the tokens of `says` and then the end. Under a grammar, noise decides the rest."""

    def __init__(self):
        self.says = ""
        self.prompt = ""  # Of the latest request.

    def __copy__(self):
        return self

    async def execute(self, step):
        rows = np.zeros((len(step.sample_requests), self.size), np.float32)
        for row, request in zip(rows, step.sample_requests):
            if not request.output:
                self.wanted = self.tokenizer.encode(f"{self.says}<eos>")
                self.prompt = self.tokenizer.decode(request.prompt)
            row[self.wanted[min(len(request.output), len(self.wanted) - 1)]] = 50
        return outputs(step, torch.from_numpy(rows))


@dataclass(frozen=True)
class ParrotLLM(gr.LLM):
    """`source` is its chat template. With `special`, its markers are special tokens."""

    parrot: Parrot = None
    special: bool = True

    def _open(self, device):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(
            tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
        )
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        core.add_special_tokens(["<eos>", *MARKERS * self.special])
        tokenizer = tf.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<eos>", chat_template=self.source
        )
        self.parrot.tokenizer, self.parrot.size = tokenizer, len(tokenizer)
        spec = ModelSpec(
            vocab_size=len(tokenizer),
            max_positions=2048,
            windows=(None,),
            token_bytes=8,
            end_ids=(tokenizer.eos_token_id,),
        )
        limits = self._limits(spec, 2**20)
        return self.parrot, spec, limits, TransformersTokenizer(tokenizer, None, spec)


async def load_parrot(engine, chat_template, *, special=True):
    llm = await engine.load("m", ParrotLLM(chat_template, parrot := Parrot(), special))
    return llm, parrot

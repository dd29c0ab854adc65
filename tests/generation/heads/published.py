"""Random heads in each published layout, with their formulas written out the slow, plain way.

Each returns `logits(text, path)`: over the whole vocabulary, for the token after `text + path`,
where the target has run on all of `text` but its last token.
"""

import json

import torch
import transformers as tf
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, silu
from transformers.models.llama import modeling_llama as llama

from generation.tiny import VOCABULARY

HIDDEN, LAYERS = 32, 7
TARGET = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def random_tensors(shapes):
    generator = torch.manual_seed(5)
    return {
        name: 0.3 * torch.randn(shape, generator=generator) + ("norm" in name)
        for name, shape in shapes.items()
    }


def save(folder, name, tensors, config):
    folder.mkdir(exist_ok=True)
    (save_file if name.endswith(".safetensors") else torch.save)(tensors, folder / name)
    (folder / "config.json").write_text(json.dumps(config))


def states(model, text):
    """The inputs of each layer, and then the last, normed state."""
    found = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    return [layer[0] for layer in found]


def _blocks(prefix, count, width):
    shapes = {f"{prefix}.{count}.weight": (VOCABULARY, width)}
    for block in range(count):
        shapes[f"{prefix}.{block}.linear.weight"] = width, width
        shapes[f"{prefix}.{block}.linear.bias"] = (width,)
    return shapes


def _run_blocks(w, prefix, count, x):
    for name in (f"{prefix}.{block}.linear" for block in range(count)):
        x = x + silu(w[f"{name}.weight"] @ x + w[f"{name}.bias"])
    return w[f"{prefix}.{count}.weight"] @ x


def medusa(model, folder, *, whole_model=False):
    w = random_tensors({k: v for head in "012" for k, v in _blocks(head, 2, HIDDEN).items()})
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # Miscounted, as some are.
    if whole_model:
        shards = {
            "pytorch_model-1.bin": model.state_dict(),
            "pytorch_model-2.bin": {f"medusa_head.{name}": w[name] for name in w},
        }
        for name, tensors in shards.items():
            save(folder, name, tensors, config)
        index = {"weight_map": {key: name for name in shards for key in shards[name]}}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    else:
        save(folder, "medusa_lm_head.pt", w, config)
    return lambda text, path: _run_blocks(w, len(path), 2, states(model, text)[-1][-1])


def redrafter(model, folder, *, rnn=True, exit_dim=24):
    shapes = _blocks("lm_head", 2, exit_dim)
    if exit_dim != 2 * HIDDEN:
        shapes |= {"input_proj.weight": (exit_dim, 2 * HIDDEN), "input_proj.bias": (exit_dim,)}
    if rnn:
        square = HIDDEN, HIDDEN
        shapes |= {"rnn_u.weight": square, "rnn_u.bias": (HIDDEN,), "rnn_w.weight": square}
    w = random_tensors(shapes)
    save(folder, "model.safetensors", w, {"model_type": "recurrent_drafting_drafter", "rnn": rnn})

    def logits(text, path):
        state = torch.zeros(HIDDEN)
        for read in model.get_input_embeddings().weight[[text[-1], *path]]:
            if rnn:
                state = silu(w["rnn_w.weight"] @ read + w["rnn_u.weight"] @ state + w["rnn_u.bias"])
            else:
                state = state + read
        x = torch.cat([states(model, text)[-1][-1], state])
        if "input_proj.weight" in w:
            x = w["input_proj.weight"] @ x + w["input_proj.bias"]
        return _run_blocks(w, "lm_head", 2, x)

    return logits


class _Layer:
    """Transformers' own attention and MLP, with random weights."""

    def __init__(self, prefix, inputs, more, **fields):
        self.fields = TARGET | {"num_hidden_layers": 1, "rms_norm_eps": 1e-3} | fields
        config = tf.LlamaConfig(**self.fields, attn_implementation="sdpa")
        self._rotary = llama.LlamaRotaryEmbedding(config)
        self._layer = layer = llama.LlamaDecoderLayer(config, 0).requires_grad_(False)
        del layer.input_layernorm
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(inputs, outputs, bias=False))
        own = {name: tensor.shape for name, tensor in layer.state_dict().items()}
        self.w = random_tensors({prefix + name: own[name] for name in own} | more)
        layer.load_state_dict({name: self.w[prefix + name] for name in own})

    def __call__(self, inputs, residual):
        rotation = self._rotary(inputs, torch.arange(len(inputs))[None])
        x = residual + self._layer.self_attn(inputs[None], rotation, None)[0][0]
        return x + self._layer.mlp(self._layer.post_attention_layernorm(x))


def eagle(model, folder):
    more = {"embed_tokens.weight": (VOCABULARY, HIDDEN), "fc.weight": (HIDDEN, 2 * HIDDEN)}
    scaling = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    layer = _Layer("layers.0.", HIDDEN, more | {"fc.bias": (HIDDEN,)}, **scaling)
    w = layer.w
    old = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save(folder, "pytorch_model.bin", w | old, layer.fields)

    def logits(text, path):
        known = states(model, text)[-1]
        for depth in range(len(path) + 1):
            embedded = w["embed_tokens.weight"][[*text[1:], *path[:depth]]]
            x = linear(torch.cat([embedded, known], 1), w["fc.weight"], w["fc.bias"])
            known = torch.cat([known, layer(x, x)[-1:]])
        return model.lm_head(known[-1])

    return logits


def eagle3(model, folder, *, style="authors"):
    prefix = "layers.0." if style == "speculators" else "midlayer."
    tokens = torch.arange(1, VOCABULARY, 3)
    more = {"fc.weight": (HIDDEN, 3 * HIDDEN), "lm_head.weight": (len(tokens), HIDDEN)}
    for name in f"{prefix}hidden_norm", f"{prefix}input_layernorm", "norm":
        more[f"{name}.weight"] = (HIDDEN,)
    layer = _Layer(prefix, 2 * HIDDEN, more)
    w, key = layer.w, "eagle_aux_hidden_state_layer_ids"
    taps, config = {
        "authors": ((2, 3, 4), layer.fields),
        "specforge": ((1, 3, 6), layer.fields | {"eagle_config": {key: [0, 2, 5]}}),
        "speculators": (
            (0, 2, 6),
            {
                "transformer_layer_config": layer.fields,
                key: [0, 2, 6],
                "norm_before_residual": True,
            },
        ),
    }[style]
    maps = {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.arange(VOCABULARY) % 3 == 1}
    save(folder, "model.safetensors", w | maps, config | {"draft_vocab_size": len(tokens)})

    def norm(x, name):
        return rms_norm(x, [HIDDEN], w[f"{name}.weight"], 1e-3)

    def logits(text, path):
        found = states(model, text)
        known = linear(torch.cat([found[tap] for tap in taps], 1), w["fc.weight"])
        for depth in range(len(path) + 1):
            embedded = model.get_input_embeddings().weight[[*text[1:], *path[:depth]]]
            normed = norm(known, f"{prefix}hidden_norm")
            inputs = torch.cat([norm(embedded, f"{prefix}input_layernorm"), normed], 1)
            residual = normed if style == "speculators" else known
            known = torch.cat([known, layer(inputs, residual)[-1:]])
        drafted = w["lm_head.weight"] @ norm(known[-1], "norm")
        return torch.full((VOCABULARY,), -torch.inf).index_copy(0, tokens, drafted)

    return logits

"""Tiny random encoders, saved as transformers and sentence-transformers save them."""

import json
import random
from contextlib import asynccontextmanager

import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

import greenroom as gr

WORDS = "red green blue room stage wait here yes no a query document user system 0 1 2 3 4".split()  # noqa: SIM905
MAX_TOKENS = 48
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_VOCABULARY = [*_SPECIAL, *WORDS, "Red", "##s", "▁"]
_COMMON = {"vocab_size": len(_VOCABULARY), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_BERT = _COMMON | {"hidden_size": 48, "intermediate_size": 100, "num_attention_heads": 3}
_BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 200}

CONFIGS = {
    "bert": lambda **more: tf.BertConfig(**_BERT | more),
    "roberta": lambda **more: tf.RobertaConfig(**_BERT | more),
    "xlm-roberta": lambda **more: tf.XLMRobertaConfig(**_BERT | more),
    "mpnet": lambda **more: tf.MPNetConfig(**_BERT | more),
    "distilbert": lambda **more: tf.DistilBertConfig(
        **_COMMON, dim=48, hidden_dim=100, n_heads=3, n_layers=2, **more
    ),
    "modernbert": lambda **more: tf.ModernBertConfig(
        **_BERT, cls_token_id=0, sep_token_id=2, local_attention=8, **more
    ),
    "qwen3": lambda **more: tf.Qwen3Config(**_BERT | more, num_key_value_heads=1, head_dim=16),
    "t5": lambda **more: tf.T5Config(**_COMMON, d_model=48, d_kv=8, d_ff=40, num_layers=1, **more),
    "fnet": lambda **more: tf.FNetConfig(**_BERT | more),
}


def text(words, seed=0):
    return " ".join(random.Random(seed + words).choices(WORDS, k=words))


TEXTS = ["", " Red  rooms ", *(text(words) for words in (1, 5, 14, 15, 30, 46, 47, 400))]


def tokenizer(token_types=False, **options):
    """Spaces are tokens too, so a text that was stripped gives another answer."""
    vocabulary = {token: at for at, token in enumerate(_VOCABULARY)}
    inner = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("  ", "isolated"),
            pre_tokenizers.Split(Regex("(?<! ) (?! )"), "removed"),
        ]
    )
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    names = ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"]
    special = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL))
    options = {"model_max_length": MAX_TOKENS, "model_input_names": names} | special | options
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def transformer(folder, family="bert", auto=tf.AutoModel, tokenizing=None, **config):
    """Weights large enough that every token, and its place, changes the output."""
    torch.manual_seed(0)
    model = auto.from_config(CONFIGS[family](**config)).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    tokenizer(family == "bert", **tokenizing or {}).save_pretrained(folder)
    return str(folder)


def classifier(folder, family="bert", labels=1, **config):
    return transformer(
        folder, family, tf.AutoModelForSequenceClassification, num_labels=labels, **config
    )


def embedder(folder, *after, base=None, reading=None, **options):
    """A checkpoint of sentence-transformers. The modules `after` follow the transformer."""
    first = modules.Transformer(base or transformer(folder / "base"), **reading or {})
    after = after or [modules.Pooling(48), modules.Normalize()]
    SentenceTransformer(modules=[first, *after], **options).save(
        str(folder / "saved"), create_model_card=False
    )
    return folder / "saved"


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@asynccontextmanager
async def loaded(model, config=None):
    async with gr.Engine() as engine:
        yield await engine.load("model", model, config)

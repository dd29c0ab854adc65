"""The architectures that the C kernels run: BERT, and those that differ from it in details."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    """Where a checkpoint keeps each weight. Those of a layer follow `layer` and its number."""

    prefix: str
    layer: str = "encoder.layer"
    attention: tuple[str, str, str, str] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    )
    feed_forward: tuple[str, str] = "intermediate.dense", "output.dense"
    norms: tuple[str, str] = "attention.output.LayerNorm", "output.LayerNorm"
    classifier: tuple[str, str, str] = "pooler.dense", "Tanh", "classifier"
    has_token_types: bool = True
    counts_from_padding: bool = False  # Positions start after the padding token's id.
    relative_bias: str | None = None

    def first_position(self, config: Any) -> int:
        if not self.counts_from_padding:
            return 0
        return 2 if self.relative_bias else int(config.pad_token_id) + 1  # MPNet's is fixed.


_ROBERTA = EncoderFamily(
    prefix="roberta",
    classifier=("classifier.dense", "Tanh", "classifier.out_proj"),
    counts_from_padding=True,
)

FAMILIES = {
    "bert": EncoderFamily(prefix="bert"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        attention=("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o"),
        norms=("attention.LayerNorm", "output.LayerNorm"),
        has_token_types=False,
        relative_bias="encoder.relative_attention_bias",
    ),
    "distilbert": EncoderFamily(
        prefix="distilbert",
        layer="transformer.layer",
        attention=("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        feed_forward=("ffn.lin1", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
        classifier=("pre_classifier", "ReLU", "classifier"),
        has_token_types=False,
    ),
}
"""By `model_type`."""

"""Any architecture that transformers runs, on any device. Texts run in groups of like length."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.head import pooling_weights
from greenroom.backends.hf.checkpoint import load_model
from greenroom_runtime.tensors.host import Array

_MAX_PADDING = 0.1
_PROBE_TOKENS = 3, 8
_LOADERS = {
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
}
# Sentence-transformers embeds with only the encoder of these. Of others, such as BART, with both.
_T5 = "t5", "mt5", "umt5"
_HALVED = "blenderbot", "blenderbot-small", "longt5", "m2m_100", "marian", "pegasus", "pegasus_x"


def load_transformer(checkpoint: EncoderCheckpoint, dtype: str) -> Any:
    """Raises ConfigError."""
    files, kind = checkpoint.files, checkpoint.config.model_type
    embeds = checkpoint.task == "feature-extraction"
    loader = "AutoModelForTextEncoding" if embeds and kind in _T5 else _LOADERS[checkpoint.task]
    model = load_model(
        loader,
        files.source,
        getattr(torch, dtype),
        subfolder=checkpoint.folder,
        unused=["pooler"] if embeds else [],
        revision=None if checkpoint.adapted else files.revision,
    )
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    return model.get_encoder() if embeds and kind in _HALVED else model


class PaddedNetwork:
    def __init__(
        self, checkpoint: EncoderCheckpoint, device: str, dtype: str, max_num_tokens: int
    ) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._model = load_transformer(checkpoint, dtype).to(device)
        self._max_tokens = max_num_tokens
        pad_id = getattr(checkpoint.config.get_text_config(), "pad_token_id", None)
        self._pad_id = max(pad_id or 0, 0)
        # A decoder finds each text's last token by the padding token, so it needs one to batch.
        if pad_id is None and checkpoint.task == "sequence-classification":
            self._max_tokens = 0
        self._max_padding = _MAX_PADDING if self._max_tokens and self._masks_padding(dtype) else 0

    def run(self, ids: Array, types: Array, lengths: Array, unpooled: Array) -> Array:
        """One float32 row for each text of a packed batch."""
        starts, groups = np.cumsum(lengths) - lengths, list(self._groups(lengths))
        results = [self._run(ids, types, starts[g], lengths[g], unpooled[g]) for g in groups]
        return torch.cat(results).cpu().numpy()[np.argsort(np.concatenate(groups))]

    def _groups(self, lengths: Array) -> Iterator[list[int]]:
        group: list[int] = []
        tokens = 0
        for text in np.argsort(-lengths, kind="stable").tolist():
            padded = (len(group) + 1) * lengths[group[0]] if group else 0
            if (
                padded > self._max_tokens
                or tokens + lengths[text] < (1 - self._max_padding) * padded
            ):
                yield group
                group, tokens = [], 0
            group.append(text)
            tokens += lengths[text]
        yield group

    def _masks_padding(self, dtype: str) -> bool:
        """Some architectures, such as FNet, mix padding into the text."""
        lengths, zeros = np.array(_PROBE_TOKENS), np.zeros(sum(_PROBE_TOKENS), np.int32)
        ids = (
            np.arange(len(zeros), dtype=np.int32) % 4
            + self._checkpoint.config.get_text_config().vocab_size // 2
        )
        end_id = getattr(self._checkpoint.config, "eos_token_id", None)
        if self._checkpoint.config.is_encoder_decoder and isinstance(end_id, int):
            ids[np.cumsum(lengths) - 1] = end_id  # BART classifies by it.
        starts = np.cumsum(lengths) - lengths
        alone, padded = (
            self._run(ids, zeros, starts[:n], lengths[:n], zeros[:n])[0] for n in (1, 2)
        )
        tolerance = 1e-4 if dtype == "float32" else 2e-2
        return bool((alone - padded).abs().max() <= tolerance * alone.abs().max())

    @torch.inference_mode()
    def _run(
        self, ids: Array, types: Array, starts: Array, lengths: Array, unpooled: Array
    ) -> Tensor:
        checkpoint, positions = self._checkpoint, np.arange(lengths.max())
        real = positions < lengths[:, None]
        index = (starts[:, None] + positions) * real
        arrays = {"input_ids": np.where(real, ids[index], self._pad_id), "attention_mask": real}
        if types.any():
            arrays["token_type_ids"] = types[index] * real
        inputs = {name: self._place(array).long() for name, array in arrays.items()}
        if checkpoint.task == "sequence-classification":
            return self._model(**inputs).logits.float()  # type: ignore[no-any-return]
        if checkpoint.task == "text-generation":
            kept, which = np.unique(lengths - 1, return_inverse=True)
            logits = self._model(**inputs, logits_to_keep=self._place(kept)).logits
            scores = logits[range(len(which)), which.tolist()][:, checkpoint.score_tokens].float()
            return scores[:, :1] - scores[:, 1:].sum(dim=1, keepdim=True)  # type: ignore[no-any-return]
        states, rows = self._model(**inputs).last_hidden_state.float(), []
        for mode in checkpoint.pooling:
            weights = self._place(pooling_weights(mode, lengths, unpooled))[..., None]
            if mode == "max":
                rows.append(states.masked_fill(weights == 0, -torch.inf).amax(dim=1))
            else:
                rows.append((states.masked_fill(weights == 0, 0) * weights).sum(dim=1))
        return torch.cat(rows, dim=1)

    def _place(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

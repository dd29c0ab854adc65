"""Any architecture that transformers runs, on any device. Texts run in groups of like length."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenroom.backends.encoder.checkpoint import EncoderCheckpoint
from greenroom.backends.encoder.head import pooling_weights
from greenroom.backends.encoder.packed import PackedModel, cannot_pack
from greenroom.backends.hf.attention.cuda import VARLEN
from greenroom.backends.hf.checkpoint import load_model
from greenroom.backends.hf.fast_paths import FastPaths, assert_agrees, needs_half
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
        self._packed: PackedModel | None = None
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
        starts = np.cumsum(lengths) - lengths
        if self._packed is not None:
            return self._run(ids, types, starts, lengths, unpooled).cpu().numpy()
        groups = list(self._groups(lengths))
        results = [self._run(ids, types, starts[g], lengths[g], unpooled[g]) for g in groups]
        return torch.cat(results).cpu().numpy()[np.argsort(np.concatenate(groups))]

    def try_packing(self, paths: FastPaths) -> None:
        """From now on run texts end to end, if that gives the same answer."""
        dtype, example = self._model.dtype, np.array(self._checkpoint.example, np.int32)
        ids, lengths = np.concatenate([example, example[:3]]), np.array([len(example), 3])

        def compare() -> None:
            plain = self.run(ids, 0 * ids, lengths, 0 * lengths)
            self._packed = PackedModel(self._model)
            packed = self.run(ids, 0 * ids, lengths, 0 * lengths)
            assert_agrees(torch.from_numpy(packed), torch.from_numpy(plain), dtype)

        unsuited = cannot_pack(self._model.config) or needs_half(dtype)
        if not paths.check(VARLEN, compare, unsuited) and self._packed is not None:
            self._packed.undo()
            self._packed = None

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
        classifies = checkpoint.task == "sequence-classification"
        if self._packed is not None:
            output = self._packed(ids, types, lengths, index[:, :1] if classifies else index)
        else:
            arrays = {"input_ids": np.where(real, ids[index], self._pad_id), "attention_mask": real}
            if types.any():
                arrays["token_type_ids"] = types[index] * real
            inputs = {name: self._place(array).long() for name, array in arrays.items()}
            if checkpoint.task == "text-generation":
                return self._score_last_tokens(inputs, lengths)
            output = self._model(**inputs)
        if classifies:
            return output.logits.float()  # type: ignore[no-any-return]
        states, rows = output.last_hidden_state.float(), []
        for mode in checkpoint.pooling:
            weights = self._place(pooling_weights(mode, lengths, unpooled))[..., None]
            if mode == "max":
                rows.append(states.masked_fill(weights == 0, -torch.inf).amax(dim=1))
            else:
                rows.append((states.masked_fill(weights == 0, 0) * weights).sum(dim=1))
        return torch.cat(rows, dim=1)

    def _score_last_tokens(self, inputs: dict[str, Tensor], lengths: Array) -> Tensor:
        kept, which = np.unique(lengths - 1, return_inverse=True)
        logits: Tensor = self._model(**inputs, logits_to_keep=self._place(kept)).logits
        last = logits[range(len(which)), which.tolist()]
        scores = last[:, self._checkpoint.score_tokens].float()
        return scores[:, :1] - scores[:, 1:].sum(dim=1, keepdim=True)

    def _place(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

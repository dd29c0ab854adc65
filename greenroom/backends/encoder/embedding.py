"""A Sentence Transformers checkpoint as a `@batched` function from text to its vector."""

import json
import posixpath
from pathlib import Path
from typing import Any

from greenroom.api.batched import Batched, batched
from greenroom_actors.config import InstanceGroup
from greenroom_actors.core.errors import ConfigError
from greenroom_actors.instance.placement import placements
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

_POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}
_REMEDY = "Wrap it in a @gr.batched function of your own."


def sentence_embedder(
    source: str, *, device: str = "cpu", dtype: str = "float32", max_batch_size: int = 32
) -> Batched[str, Array] | None:
    """None for a checkpoint of any other kind. It reads files, and may download them."""
    if (modules := _read_json(source, "modules.json")) is None:
        return None
    device = placements([InstanceGroup(device=device)])[0].device
    encoder = _Encoder(source, modules, device, dtype)
    return batched(max_batch_size=max_batch_size, cost=len)(encoder.embed)


class _Encoder:
    def __init__(self, source: str, modules: list[Any], device: str, dtype: str) -> None:
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if list(paths)[:2] != ["Transformer", "Pooling"] or list(paths)[2:] not in (
            [],
            ["Normalize"],
        ):
            raise ConfigError(
                f"{source} is made of the modules {list(paths)}, and greenroom serve runs "
                f"Transformer, Pooling and Normalize. {_REMEDY}"
            )
        self._normalize = "Normalize" in paths
        folder = paths["Transformer"]
        pooling = _read_json(source, posixpath.join(paths["Pooling"], "config.json")) or {}
        self._pooling = _pooling(source, pooling)
        settings = _read_json(source, posixpath.join(folder, "sentence_bert_config.json")) or {}
        prompts = _read_json(source, "config_sentence_transformers.json") or {}
        self._prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), "")
        if self._prompt and not pooling.get("include_prompt", True):
            raise ConfigError(f"{source} leaves its prompt out of the pooling. {_REMEDY}")
        self._lower = settings.get("do_lower_case", False)
        self._torch = torch = _library("torch")
        auto, options = _library("transformers"), {"subfolder": folder, "trust_remote_code": False}
        self._tokenizer = auto.AutoTokenizer.from_pretrained(source, **options)
        self._tokenizer.padding_side = "right"  # Or padding would shift a text's positions.
        model, report = auto.AutoModel.from_pretrained(
            source, dtype=getattr(torch, dtype), output_loading_info=True, **options
        )
        # Transformers fills these at random, as for a checkpoint that needs code of its own.
        if missing := sorted(key for key in report["missing_keys"] if "pooler." not in key):
            raise ConfigError(
                f"{source} lacks {len(missing)} of the weights of {type(model).__name__}, such as "
                f"{missing[0]}. {_REMEDY}"
            )
        self._model = model.to(device).eval()
        self._max_tokens = settings.get("max_seq_length") or min(
            self._tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512)
        )

    def embed(self, texts: list[str]) -> list[Array]:
        torch, texts = self._torch, [(self._prompt + text).strip() for text in texts]
        tokens = self._tokenizer(
            [text.lower() for text in texts] if self._lower else texts,
            padding=True,
            truncation=True,
            max_length=self._max_tokens,
            return_tensors="pt",
        ).to(self._model.device)
        with torch.inference_mode():
            states = self._model(**tokens)[0].float()
            vectors = self._pool(states, tokens["attention_mask"].bool()[..., None])
            if self._normalize:
                vectors = torch.nn.functional.normalize(vectors, dim=1)
        return [vector.copy() for vector in vectors.cpu().numpy()]

    def _pool(self, states: Any, real: Any) -> Any:
        if self._pooling == "cls":
            return states[:, 0]
        if self._pooling == "lasttoken":
            return states[range(len(states)), real.sum(dim=(1, 2)) - 1]
        if self._pooling == "max":
            return states.masked_fill(~real, -float("inf")).amax(dim=1)
        return states.masked_fill(~real, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)


def _pooling(source: str, settings: dict[str, Any]) -> str:
    prefix = "pooling_mode_"
    flagged = [key.removeprefix(prefix) for key, on in settings.items() if on and prefix in key]
    modes = settings.get("pooling_mode") or [_POOLINGS.get(mode, mode) for mode in flagged]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise ConfigError(
            f"{source} pools its tokens by {modes}, and greenroom serve runs one of "
            f"{list(_POOLINGS.values())}. {_REMEDY}"
        )
    return str(modes[0])


def _library(name: str) -> Any:
    return require(name, extra="llm", needed_for="A Hugging Face model")


def _read_json(source: str, name: str) -> Any:
    """None where the checkpoint has no such file, or cannot be had at all."""
    try:
        file = _library("transformers.utils").cached_file(source, name)
    except OSError:
        return None
    try:
        return None if file is None else json.loads(Path(file).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{file} is not valid JSON: {error}.") from None

"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require


class CheckpointFiles:
    """All come from one revision. Settings are fetched at once, and weights when asked for."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.revision: str | None = None
        self._folder = Path(source)
        if self._folder.is_dir():
            return
        try:
            patterns = ["*config*.json", "modules.json"]
            self._folder = Path(_hub().snapshot_download(source, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise ConfigError(f"{source!r} is no folder or Hugging Face model: {error}") from error
        self.revision = self._folder.name

    def settings(self, name: str, folder: str = "") -> Any:
        """A JSON file's content, or None if there is no such file."""
        if not (path := self._folder / self._relative(name, folder)).is_file():
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ConfigError(f"{path} is not valid JSON: {error}.") from None

    def weights(self, name: str, folder: str = "") -> Path | None:
        """None if there is no such file."""
        relative = self._relative(name, folder)
        if self.revision is None:
            return path if (path := self._folder / relative).is_file() else None
        with suppress(_hub().errors.EntryNotFoundError):
            return Path(_hub().hf_hub_download(self.source, relative, revision=self.revision))
        return None

    def options(self, folder: str) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"subfolder": folder, "revision": self.revision, "trust_remote_code": False}

    def _relative(self, name: str, folder: str) -> str:
        path = PurePosixPath(folder, name)
        if path.is_absolute() or ".." in path.parts:
            raise ConfigError(f"{self.source!r} names {folder!r}, which is outside its own folder.")
        return str(path)


def _hub() -> Any:
    return require("huggingface_hub", extra="encoders", needed_for="A Hugging Face model")


def checkpoint_kind(source: str) -> str:
    """One of "embedder", "reranker", "classifier" and "llm". Raises ConfigError.

    It reads only the checkpoint's settings, which it may download.
    """
    files = CheckpointFiles(source)
    if files.settings("modules.json") is not None:
        general = files.settings("config_sentence_transformers.json") or {}
        return "reranker" if general.get("model_type") == "CrossEncoder" else "embedder"
    config = files.settings("config.json") or {}
    architecture = (config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels")
        return "reranker" if labels == 1 else "classifier"
    if architecture.endswith(("ForMaskedLM", "ForPreTraining", "EncoderModel")):
        return "embedder"
    headless = architecture.endswith("Model") and "LMHead" not in architecture
    generates = config.get("is_encoder_decoder") or files.settings("generation_config.json")
    return "embedder" if headless and not generates else "llm"

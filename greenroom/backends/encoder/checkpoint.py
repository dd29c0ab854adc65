"""Reads a checkpoint as sentence-transformers does, or a classifier's as transformers does.

Every setting that would change a result is applied, or refused by name.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np
import transformers
from safetensors.numpy import load_file

from greenroom.backends.encoder import head
from greenroom.backends.encoder.files import CheckpointFiles
from greenroom.backends.encoder.native.families import FAMILIES
from greenroom.backends.encoder.tokenizer import ChatFormat, EncoderTokenizer
from greenroom_actors.config.checks import is_whole
from greenroom_actors.core.errors import ConfigError
from greenroom_runtime.extras import require
from greenroom_runtime.tensors.host import Array

Task = Literal["feature-extraction", "sequence-classification", "text-generation"]

_LONGEST = 8192  # Tokens, for a checkpoint that states no limit.
_EXAMPLE = (
    "A green room is where 12 performers wait, quietly. Is the stage ready for them? Not yet!"
)
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_SETTINGS_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_POOLING_FLAGS = dict(
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"),
        head.POOLING_MODES,
    ),
    lasttoken="lasttoken",
)
_WIRING = "module_input_name", "module_output_name"
_PADDING = "padding", "padding_side", "pad_to_multiple_of"  # Masked, so they change nothing.


@dataclass(kw_only=True)
class EncoderCheckpoint:
    """What a network needs, apart from the transformer's weights. It is sent to workers."""

    files: CheckpointFiles
    folder: str
    config: Any
    task: Task
    width: int  # Of the row that the last layer gives.
    max_tokens: int = 0
    pooling: tuple[str, ...] = ()
    score_tokens: tuple[int, ...] = ()  # A score is the first one's logit, less the second one's.
    layers: list[head.Layer] = field(default_factory=list)
    adapted: bool = False  # It has a LoRA adapter to merge.
    example: tuple[int, ...] = ()  # A text's tokens, to check a network with.


class CheckpointReader:
    """`kind` is "embedder", "reranker" or "classifier". Raises ConfigError."""

    def __init__(self, source: str, kind: str, max_seq_len: int | None) -> None:
        self._files = files = CheckpointFiles(source)
        self._kind = kind
        self._pools_prompt = True
        modules = files.settings("modules.json") if kind != "classifier" else None
        general = (modules and files.settings("config_sentence_transformers.json")) or {}
        wanted = "SentenceTransformer" if kind == "embedder" else "CrossEncoder"
        if modules and (saved := general.get("model_type", "SentenceTransformer")) != wanted:
            self._refuse(f"the model_type {saved!r} of sentence-transformers")
        names = [self._module_name(module) for module in modules or ()]
        if modules and names[0] != "Transformer":
            self._refuse(f"{names[0]} as its first module")
        folder = modules[0]["path"] if modules else ""
        found = (files.settings(name, folder) for name in _SETTINGS_FILES if modules)
        settings: dict[str, Any] = next(filter(None, found), {})
        config = self._config(folder)
        task = settings.get("transformer_task", "feature-extraction") if modules else None
        task = task or self._default_task(config)
        if task not in _OUTPUTS:
            self._refuse(f"transformer_task={task!r}")
        width = 0 if task != "sequence-classification" else config.num_labels
        self.checkpoint = EncoderCheckpoint(
            files=files, folder=folder, config=config, task=task, width=width
        )
        self.checkpoint.adapted = files.settings("adapter_config.json", folder) is not None
        auto: Any = transformers.AutoTokenizer
        tokenizer = auto.from_pretrained(source, **files.options(folder))
        for name, module in zip(names[1:], (modules or ())[1:]):
            self._add_module(name, module["path"])
        if not modules:
            self._add_default_modules(tokenizer)
        self._check_output()
        self.prompts = {"query": "", "document": ""} if kind == "embedder" else {}
        self.prompts |= {name: text or "" for name, text in (general.get("prompts") or {}).items()}
        self.default_prompt: str | None = general.get("default_prompt_name")
        if self.default_prompt not in (None, *self.prompts):
            self._refuse(f"default_prompt_name={self.default_prompt!r}, and no such prompt")
        width = self.checkpoint.width
        self.dimensions: int = min(self._whole(general, "truncate_dim") or width, width)
        self.activation = self._final_activation(general)
        self.tokenizer = self._tokenizer(tokenizer, settings, bool(modules), max_seq_len)

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigError(
            f"{self._files.source!r} has {what}, which gr.{self._kind.title()} cannot apply. Wrap "
            "the model in a @gr.batched function of your own."
        )

    def _only(self, settings: Mapping[str, Any], known: Collection[str], where: str) -> None:
        for name, value in settings.items():
            if name not in known and value not in (None, {}):
                self._refuse(f"{name}={value!r} in {where}")

    def _whole(self, settings: Mapping[str, Any], name: str) -> int | None:
        if (value := settings.get(name)) is not None and not is_whole(value, 1):
            self._refuse(f"{name}={value!r}")
        return value

    def _module_name(self, module: Mapping[str, Any]) -> str:
        if not module["type"].startswith("sentence_transformers."):
            self._refuse(f"the module {module['type']}, with code of its own")
        return str(module["type"].rpartition(".")[2])

    def _config(self, folder: str) -> Any:
        files = self._files
        fields = files.settings("config.json", folder)
        if fields is None and (adapter := files.settings("adapter_config.json", folder)):
            files, folder = CheckpointFiles(adapter["base_model_name_or_path"]), ""
            fields = files.settings("config.json")
        if fields is None:
            raise ConfigError(f"{files.source!r} has no config.json. Name a saved model's folder.")
        if fields.get("quantization_config"):
            self._refuse("a quantization_config")
        if fields.get("model_type") not in transformers.CONFIG_MAPPING:
            self._refuse(f"model_type={fields.get('model_type')!r}, unknown to transformers")
        # Transformers reads this for few models, and would run the others as if it were absolute.
        positions = fields.get("position_embedding_type", "absolute")
        if fields["model_type"] in FAMILIES and positions != "absolute":
            self._refuse(f"position_embedding_type={positions!r}")
        return transformers.AutoConfig.from_pretrained(files.source, **files.options(folder))

    def _default_task(self, config: Any) -> Task:
        if self._kind == "embedder":
            return "feature-extraction"
        architecture = (config.architectures or ["model with no head"])[0]
        if self._kind == "reranker" and architecture.endswith("ForCausalLM"):
            return "text-generation"
        if not architecture.endswith("ForSequenceClassification"):
            raise ConfigError(
                f"{self._files.source!r} is a {architecture}, and gr.{self._kind.title()} needs a "
                "checkpoint for sequence classification. To embed text, use gr.Embedder."
            )
        return "sequence-classification"

    def _add_default_modules(self, tokenizer: Any) -> None:
        checkpoint, config = self.checkpoint, self.checkpoint.config
        if checkpoint.task == "text-generation":
            checkpoint.score_tokens = tuple(tokenizer.convert_tokens_to_ids(["yes", "no"]))
            checkpoint.width = 1
        elif checkpoint.task == "feature-extraction":
            decodes = (config.architectures or [""])[0].endswith("ForCausalLM")
            causal = decodes and getattr(config, "is_causal", True)
            self._pool(["lasttoken" if causal else "mean"])

    def _pool(self, modes: list[str]) -> None:
        checkpoint, config = self.checkpoint, self.checkpoint.config.get_text_config()
        if not set(modes) <= set(head.POOLING_MODES):
            self._refuse(f"pooling_mode={modes!r}")
        checkpoint.pooling = tuple(modes)
        checkpoint.width = len(modes) * getattr(config, "word_embed_proj_dim", config.hidden_size)

    def _add_module(self, name: str, folder: str) -> None:
        checkpoint, where = self.checkpoint, f"its {name} module"
        settings = self._files.settings("config.json", folder) or {}
        has_rows = bool(checkpoint.width)
        if name == "Pooling" and checkpoint.task == "feature-extraction" and not has_rows:
            flags = {f"pooling_mode_{flag}": mode for flag, mode in _POOLING_FLAGS.items()}
            sizes = "embedding_dimension", "word_embedding_dimension"
            self._only(settings, {*flags, *sizes, "pooling_mode", "include_prompt"}, where)
            flagged = [mode for flag, mode in flags.items() if settings.get(flag)]
            modes = settings.get("pooling_mode") or flagged or "mean"
            self._pool([modes] if isinstance(modes, str) else modes)
            self._pools_prompt = settings.get("include_prompt", True)
        elif name == "LogitScore" and checkpoint.task == "text-generation" and not has_rows:
            tokens = settings["true_token_id"], settings.get("false_token_id")
            checkpoint.score_tokens = tuple(token for token in tokens if token is not None)
            checkpoint.width = 1
        elif name in ("Dense", "LayerNorm", "Normalize") and has_rows:
            rows = "sentence_embedding", "scores" if self._kind == "reranker" else None, None
            self._only({k: settings[k] for k in _WIRING if settings.get(k) not in rows}, (), where)
            checkpoint.layers.append(self._layer(name, settings, folder))
        elif name != "Dropout":
            self._refuse(f"the module {name}{'' if has_rows else ' before any pooling'}")

    def _layer(self, name: str, settings: Mapping[str, Any], folder: str) -> head.Layer:
        if name == "Normalize":
            return head.normalize
        weights, width = self._module_weights(folder), self.checkpoint.width
        if name == "LayerNorm":
            return head.LayerNorm(weights["norm.weight"], weights["norm.bias"])
        weight, residual = weights["linear.weight"], None
        if weight.shape[1] != width:
            self._refuse(f"a Dense module of {weight.shape[1]} inputs after {width} outputs")
        if settings.get("use_residual"):
            projection = weights.get("residual.weight")
            residual = head.identity if projection is None else head.Dense(projection, None)
        self.checkpoint.width = len(weight)
        activation = self._activation(settings.get("activation_function", "torch.nn.Tanh"))
        return head.Dense(weight, weights.get("linear.bias"), activation, residual)

    def _module_weights(self, folder: str) -> dict[str, Array]:
        if path := self._files.weights("model.safetensors", folder):
            require("ml_dtypes", extra="encoders", needed_for="Weights in bfloat16")
            return {name: array.astype(np.float32) for name, array in load_file(path).items()}
        if path := self._files.weights("pytorch_model.bin", folder):
            torch = require("torch", extra="encoders", needed_for="Weights in PyTorch's format")
            tensors = torch.load(path, map_location="cpu", weights_only=True)
            return {name: tensor.float().numpy() for name, tensor in tensors.items()}
        raise ConfigError(f"{self._files.source!r} has no weights in {folder}.")

    def _activation(self, path: str) -> head.Layer:
        if not path.startswith("torch.") or path.rpartition(".")[2] not in head.ACTIVATIONS:
            self._refuse(f"the activation {path}")
        return head.ACTIVATIONS[path.rpartition(".")[2]]

    def _check_output(self) -> None:
        if not (width := self.checkpoint.width):
            self._refuse("no module that pools its tokens")
        if self._kind == "reranker" and width != 1:
            raise ConfigError(
                f"{self._files.source!r} gives {width} scores for a pair of texts, and a reranker "
                "gives one. Use gr.Classifier, which takes pairs too."
            )

    def _final_activation(self, general: Mapping[str, Any]) -> head.Layer:
        """What turns logits into scores."""
        config = self.checkpoint.config
        if self._kind == "reranker":
            return self._activation(
                general.get("activation_fn")
                or getattr(config, "sentence_transformers", {}).get("activation_fn")
                or getattr(config, "sbert_ce_default_activation_function", None)
                or "torch.nn.Sigmoid"
            )
        if self._kind == "embedder" or config.problem_type == "regression":
            return head.identity
        apart = config.problem_type == "multi_label_classification" or config.num_labels == 1
        return head.sigmoid if apart else head.softmax

    def _tokenizer(
        self, tokenizer: Any, settings: Mapping[str, Any], has_modules: bool, limit: int | None
    ) -> EncoderTokenizer:
        checkpoint, rest = self.checkpoint, dict(settings)
        lower, modalities = rest.pop("do_lower_case", False), rest.pop("modality_config", None)
        given = rest.pop("tokenizer_args", None) or rest.pop("processor_kwargs", None) or {}
        loading = rest.pop("model_args", None) or rest.pop("model_kwargs", None) or {}
        processing = rest.pop("processing_kwargs", None) or {}
        template = dict(processing.get("chat_template") or {})
        sizes = {
            k: template.pop(k) for k in ("max_length", "truncation", *_PADDING) if k in template
        }
        text = {**(processing.get("text") or {}), **(processing.get("common") or {}), **sizes}
        if text.get("truncation") in (True, "longest_first"):
            del text["truncation"]
        read = "max_seq_length", "transformer_task", "module_output_name", "unpad_inputs"
        self._only(rest, read, "its Transformer module")
        self._only(loading, ("attn_implementation", "trust_remote_code"), "model_kwargs")
        self._only(given, ("model_max_length", "trust_remote_code", *_PADDING), "processor_kwargs")
        self._only(text, ("max_length", "add_special_tokens", *_PADDING), "processing_kwargs")
        if not has_modules and self._kind != "classifier" and tokenizer.chat_template:
            modalities = {"message": {}}
        chat = self._chat_format(tokenizer, modalities or {"text": {}}, template)

        config = checkpoint.config.get_text_config()
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0)
        stated = (
            self._whole(text, "max_length")
            or self._whole(given, "model_max_length")
            or self._whole(settings, "max_seq_length")
            or min(tokenizer.model_max_length, positions or tokenizer.model_max_length)
        )
        if family := FAMILIES.get(config.model_type):
            positions -= family.first_position(config)
            stated = min(stated, positions)
        longest = _LONGEST if stated > 2**32 else stated
        if limit and limit > max(positions, longest):
            raise ConfigError(
                f"max_seq_len is {limit}, and {self._files.source!r} reads at most "
                f"{max(positions, longest)} tokens."
            )
        checkpoint.max_tokens = limit or longest
        example = tokenizer(_EXAMPLE, verbose=False)["input_ids"][: checkpoint.max_tokens]
        checkpoint.example = tuple(token % config.vocab_size for token in example)
        return EncoderTokenizer(
            tokenizer,
            max_tokens=checkpoint.max_tokens,
            vocab_size=config.vocab_size,
            lower=lower,
            special_tokens=text.get("add_special_tokens", True),
            pools_prompt=self._pools_prompt,
            chat=chat,
        )

    def _chat_format(
        self, tokenizer: Any, modalities: Mapping[str, Any], options: dict[str, Any]
    ) -> ChatFormat | None:
        """Where a checkpoint takes messages, sentence-transformers sends every text as one."""
        name = "message" if "message" in modalities else "text"
        usual = {"method": "forward", "method_output_name": _OUTPUTS[self.checkpoint.task]}
        if name not in modalities or any(modalities[name].get(k, v) != v for k, v in usual.items()):
            self._refuse(f"modality_config={modalities!r}")
        if name == "text":
            return None
        if not isinstance(template := tokenizer.chat_template, str):
            self._refuse("messages in its modality_config, but no single chat template")
        form = modalities[name].get("format", "auto")
        reads_parts = ("content[0]", "message.content[", ".type", "'type'", '"type"')
        structured = (
            any(map(template.__contains__, reads_parts)) if form == "auto" else form != "flat"
        )
        return ChatFormat(structured, options.pop("restore_suffix", True), options)

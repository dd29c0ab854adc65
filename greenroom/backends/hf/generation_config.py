"""Reads how a checkpoint asks to be decoded, as transformers' `generate` would."""

from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from greenroom_actors.core.errors import ConfigError, InvalidRequest
from greenroom_actors.schedulers.generation.sampling import GenerationConfig, Sampling
from greenroom_actors.schedulers.generation.spec import Languages, Timestamps

# Each setting that changes the output and is not applied, with the value that does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "num_beam_groups": 1,
    "constraints": None,
    "force_words_ids": None,
    "token_healing": False,
    "max_time": None,
    "no_speech_threshold": None,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
}
_UNSUPPORTED_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Older versions of transformers wrote their own fallbacks into every config.json.
_FALLBACKS = {"max_length": 20, "top_k": 50, "do_sample": False}


def read_settings(source: str) -> dict[str, Any]:
    """What is set in generation_config.json, or else in config.json. Raises ConfigError."""
    read = transformers.GenerationConfig.from_pretrained
    try:
        try:
            settings = read(source).to_dict()
        except OSError:
            if Path(source, "generation_config.json").exists():
                raise
            settings = read(source, "config.json", _from_model_config=True).to_dict()
            settings |= {name: None for name, own in _FALLBACKS.items() if settings[name] == own}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"The generation config of {source!r} cannot be read: {error}") from error
    return {name: value for name, value in settings.items() if value is not None}


def generation_config(
    settings: dict[str, Any], config: Any, end_ids: tuple[int, ...], *, audio: bool
) -> GenerationConfig:
    """`config` is the model's. Raises ConfigError."""
    fields = {n: settings[n] for n in GenerationConfig.__struct_fields__ if n in settings}
    # A decoder that says nothing is sampled, as vLLM does. Transformers would be greedy.
    fields.setdefault(
        "do_sample", not config.is_encoder_decoder and fields.get("num_beams", 1) == 1
    )
    if audio:  # Whisper's max_length does not count its prompt.
        fields.setdefault("max_new_tokens", fields.pop("max_length", None))
    if isinstance(stop := fields.get("stop_strings"), str):
        fields["stop_strings"] = [stop]
    forced_end = token_ids(fields.get("forced_eos_token_id"), config.vocab_size)
    fields["forced_eos_token_id"] = min(forced_end, default=None)
    fields["unsupported"] = _changed(settings, _UNSUPPORTED)
    if forced_end and min(forced_end) not in end_ids:
        fields["unsupported"].append("a forced_eos_token_id that is no eos_token_id")
    fields["unsupported_sampling"] = _changed(settings, _UNSUPPORTED_SAMPLING)
    try:
        read = msgspec.convert(fields, GenerationConfig)
        shared = fields.keys() & Sampling.__dataclass_fields__.keys()
        Sampling(**{name: fields[name] for name in shared}, stop=read.stop_strings)
        Sampling(beam_width=read.num_beams, no_repeat_ngram_size=read.encoder_no_repeat_ngram_size)
    except (msgspec.ValidationError, InvalidRequest) as error:
        raise ConfigError(f"The checkpoint's generation config is wrong. {error}") from None
    for ids in *read.bad_words_ids, *(ids for ids, _ in read.sequence_bias):
        if not ids or token_ids(ids, config.vocab_size) != ids:
            raise ConfigError(
                f"The checkpoint's bad_words_ids or sequence_bias has {list(ids)}. Each entry "
                f"needs one or more token ids below {config.vocab_size}."
            )
    # Transformers never bans an end id.
    bad_words = tuple(ids for ids in read.bad_words_ids if len(ids) > 1 or ids[0] not in end_ids)
    return msgspec.structs.replace(read, bad_words_ids=bad_words)


def decoder_start(
    settings: dict[str, Any], config: Any, *, audio: bool
) -> tuple[tuple[int, ...], Languages | None]:
    """An encoder-decoder's first tokens, and Whisper's languages. Raises ConfigError."""
    names = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    start = [settings[name] for name in names if name in settings][:1]
    if not audio:
        return tuple(start), None
    language, task = settings.get("language"), settings.get("task")
    if language is None and task is None:
        forced = settings.get("forced_decoder_ids", getattr(config, "forced_decoder_ids", None))
        if [place for place, _ in forced or ()] != list(range(1, len(forced or ()) + 1)):
            raise ConfigError(
                f"forced_decoder_ids must fill the places from 1 on, unlike {forced}."
            )
        start += [token for _, token in forced or ()]
    languages = None
    if codes := {name.strip("<|>"): n for name, n in settings.get("lang_to_id", {}).items()}:
        ids = codes | {name: codes[c] for name, c in TO_LANGUAGE_CODE.items() if c in codes}
        tasks = settings.get("task_to_id", {})
        chosen = start[1] if len(start) > 1 else None
        try:
            chosen = chosen if language is None else ids[str(language).lower().strip("<|>")]
            start += [tasks[task or "transcribe"]] if task or (language and tasks) else []
        except KeyError as unknown:
            raise ConfigError(
                f"The checkpoint's generation config has the language or task {unknown}, which is "
                "not in its lang_to_id or task_to_id."
            ) from None
        languages = Languages(ids, tasks, detect=chosen is None)
        replaced = 0 if language or task else 1  # Only forced_decoder_ids has filled this place.
        start[1 : 1 + replaced] = [min(ids.values()) if chosen is None else chosen]
    elif language or task:
        raise ConfigError(
            "The checkpoint's generation config has a language or task, but no lang_to_id."
        )
    if start[-1] != (no_timestamps := settings.get("no_timestamps_token_id")):
        start.append(no_timestamps)
    return tuple(token for token in start if token is not None), languages


def read_timestamps(settings: dict[str, Any]) -> Timestamps | None:
    if (no_timestamps := settings.get("no_timestamps_token_id")) is None:
        return None
    return Timestamps(
        first=no_timestamps + 1,
        max_initial=settings.get("max_initial_timestamp_index"),
        previous_text=settings.get("prev_sot_token_id"),
        by_default=bool(settings.get("return_timestamps")),
        condition_on_prev_tokens=bool(settings.get("condition_on_prev_tokens")),
    )


def token_ids(value: Any, vocab_size: int) -> tuple[int, ...]:
    """From one id, a list or None, without those that the model cannot give."""
    ids = [value] if isinstance(value, int) else value or []
    return tuple(token for token in ids if 0 <= token < vocab_size)


def _changed(settings: dict[str, Any], neutral: dict[str, Any]) -> list[str]:
    return [name for name, value in neutral.items() if settings.get(name, value) != value]

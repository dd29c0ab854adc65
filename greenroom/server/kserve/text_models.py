"""Language models, encoders and @batched functions, which take text as BYTES tensors."""

import dataclasses
import re
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from greenroom.api.llm.handle import LLMHandle
from greenroom.server.http.json_text import OBJECT, parse_json
from greenroom.server.kserve.calls import InferCall, Outputs, take_scheduling
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.tensors import datatype_of, text_tensor, to_values
from greenroom.server.limits import ServerLimits, check_prompt, check_texts
from greenroom_actors.collector.validate import check_output_names
from greenroom_actors.config import Input, ModelConfig, Output
from greenroom_actors.core.errors import InvalidRequest, ModelError
from greenroom_actors.core.request import checked_id
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.generation.output.results import Completion
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_runtime.tensors.host import Array, as_tensor, on_host

_TEXT_INPUT = Input("text_input", "BYTES", [1])
# The names that Triton's vLLM and TensorRT-LLM backends use.
_ALIASES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
}
# Theirs that change nothing here at these values. Padding is never seen, whatever its token.
_NEUTRAL = {
    **dict.fromkeys(["n", "num_return_sequences"], 1),
    **dict.fromkeys(
        ["return_log_probs", "return_context_logits", "return_generation_logits"], False
    ),
    **dict.fromkeys(["return_finish_reason", "pad_id"]),
}
_NOT_TEXT = {*_NEUTRAL, *(f.name for f in dataclasses.fields(Sampling) if "str" not in str(f.type))}
_NUMBER = re.compile(r"-?\d{1,20}(\.\d{1,20})?([eE][-+]?\d{1,3})?", re.ASCII)
_SETTINGS = [field.name for field in dataclasses.fields(Sampling) if "logprobs" not in field.name]
_PYTHON_NAME = re.compile(rf"""^Sampling: |(?<![\w"'`.])({"|".join(_ALIASES.values())})\b""")


class _ServedText(ServedModel):
    def _values(self, call: InferCall) -> dict[str, Any]:
        """The one value of each input that came."""
        types = {spec.name: spec.data_type for spec in self.config.inputs}
        values = {}
        for name, array in call.inputs.items():
            if types.get(name) != (given := datatype_of(array.dtype)) or array.size != 1:
                raise InvalidRequest(
                    f"Model {self.endpoint.model_name!r} takes one value for each of {types}, not "
                    f"{name!r} as {given} {list(array.shape)}."
                )
            values[name] = array.item()
        if "text_input" not in values:
            raise InvalidRequest(f"Input 'text_input' is missing; the request has {list(values)}.")
        values["text_input"] = _text("text_input", values["text_input"], self.limits)
        return values


class ServedLanguage(_ServedText):
    config = ModelConfig(
        backend="greenroom_llm",
        inputs=[
            _TEXT_INPUT,
            Input("stream", "BOOL", [1], optional=True),
            Input("sampling_parameters", "BYTES", [1], optional=True),
            Input("exclude_input_in_output", "BOOL", [1], optional=True),
        ],
        outputs=[Output("text_output", "BYTES", [1]), Output("finish_reason", "BYTES", [1])],
    )
    decoupled = True
    _handle: LLMHandle

    def _values(self, call: InferCall) -> dict[str, Any]:
        """TensorRT-LLM's clients send each setting as a tensor. Those become parameters."""
        for name in call.inputs.keys() & {*_ALIASES, *_SETTINGS, *_NEUTRAL}:
            values = to_values(name, call.inputs.pop(name))
            call.parameters[name] = values[0] if len(values) == 1 else values
        return super()._values(call)

    async def infer(self, call: InferCall) -> Outputs:
        values = self._values(call)
        if values.get("stream"):
            raise InvalidRequest(
                "stream is true, but this call has one reply. Leave it out, or use gRPC's "
                "ModelStreamInfer or the generate_stream route."
            )
        given, options = self._parameters(call, values)
        with _errors_naming(given):
            result = await self._handle.generate(values["text_input"], _sampling(given), **options)
        return _completion_outputs(call, _echo(values), result)

    async def stream(self, call: InferCall) -> AsyncGenerator[tuple[Outputs, bool], None]:
        if not (values := self._values(call)).get("stream"):
            yield await self.infer(call), True
            return
        given, options = self._parameters(call, values)
        prompt, echo = values["text_input"], _echo(values)
        with _errors_naming(given):
            async with self._handle.stream(prompt, _sampling(given), **options) as chunks:
                async for chunk in chunks:
                    yield _completion_outputs(call, echo, chunk), chunk.finish_reason is not None
                    echo = ""

    def _parameters(self, call: InferCall, values: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """The sampling settings, by the client's names, and the call's other options."""
        check_output_names(tuple(call.outputs), [spec.name for spec in self.config.outputs])
        options = take_scheduling(call, self.endpoint)
        given = call.parameters
        if text := values.get("sampling_parameters"):
            given = given | parse_json(text, OBJECT, self.limits)
        given = {name: value for name, value in given.items() if value is not None and value != ""}
        for name, value in list(given.items()):
            if isinstance(value, str) and _ALIASES.get(name, name) in _NOT_TEXT:
                value = given[name] = _from_text(value)
            if name in _NEUTRAL and _NEUTRAL[name] not in (None, given.pop(name)):
                raise InvalidRequest(f"{name} may only be {_NEUTRAL[name]}, not {value!r:.80}.")
        if "cache_salt" in given:
            options["cache_salt"] = str(checked_id("cache_salt", given.pop("cache_salt")))
        for name in given:
            if _ALIASES.get(name, name) not in _SETTINGS:
                raise InvalidRequest(
                    f"There is no parameter {name!r:.80}. A language model takes "
                    f"{', '.join([*_ALIASES, *_SETTINGS])}, cache_salt, priority and timeout."
                )
        return given, options


class ServedFunction(_ServedText):
    """Its item is the text. A result of numbers is `output`, and any other is `text_output`."""

    config = ModelConfig(backend="greenroom_function", inputs=[_TEXT_INPUT])

    async def infer(self, call: InferCall) -> Outputs:
        text, name = self._values(call)["text_input"], self.endpoint.model_name
        result = await self._call(text, _only_scheduling(call, self.endpoint))
        try:
            outputs = _result_outputs(result)
        except (TypeError, ValueError, OverflowError) as error:
            raise ModelError(
                f"Function {name!r} returned a {type(result).__name__}, which cannot be sent "
                f"({error}). Return text, numbers or what JSON can hold."
            ) from error
        check_output_names(tuple(call.outputs), list(outputs))
        return outputs

    async def _call(self, text: str, options: Any) -> object:
        return await self._handle.with_options(**options)(text)


class ServedEmbedder(ServedFunction):
    config = ModelConfig(
        backend="greenroom_encoder", inputs=[_TEXT_INPUT], outputs=[Output("output", "FP32", [-1])]
    )

    async def _call(self, text: str, options: Any) -> object:
        return await self._handle.embed(text, **options)


class ServedClassifier(ServedFunction):
    config = dataclasses.replace(
        ServedEmbedder.config, outputs=[Output("text_output", "BYTES", [1])]
    )

    async def _call(self, text: str, options: Any) -> object:
        return await self._handle.classify(text, **options)


class ServedReranker(ServedModel):
    config = dataclasses.replace(
        ServedEmbedder.config, inputs=[_TEXT_INPUT, Input("documents", "BYTES", [-1])]
    )

    async def infer(self, call: InferCall) -> Outputs:
        check_output_names(tuple(call.outputs), ["output"])
        given = {name: array.size for name, array in call.inputs.items() if array.dtype.hasobject}
        if len(call.inputs) != 2 or given.get("text_input") != 1 or "documents" not in given:
            raise InvalidRequest(
                f"Model {self.endpoint.model_name!r} takes two BYTES inputs: one query as "
                "text_input, and documents."
            )
        check_texts("documents", raw := call.inputs["documents"].ravel(), self.limits)
        query = _text("text_input", call.inputs["text_input"].item(), self.limits)
        documents = [_text("documents", each, self.limits) for each in raw]
        options = _only_scheduling(call, self.endpoint)
        return {"output": await self._handle.score(query, documents, **options)}


def _text(name: str, raw: bytes, limits: ServerLimits) -> str:
    try:
        text = raw.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Input {name!r} must be UTF-8 text: {error}.") from None
    check_prompt(len(text), limits)
    return text


def _only_scheduling(call: InferCall, endpoint: Endpoint) -> Any:
    options = take_scheduling(call, endpoint)
    if call.parameters:
        raise InvalidRequest(
            f"Model {endpoint.model_name!r} takes the parameters priority and timeout, not "
            f"{list(call.parameters)}."
        )
    return options


def _sampling(given: dict[str, Any]) -> Sampling:
    settings = {_ALIASES.get(name, name): value for name, value in given.items()}
    if "logit_bias" in settings:
        try:
            bias = msgspec.convert(settings["logit_bias"], dict[int, float], str_keys=True)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"logit_bias maps token ids to numbers: {error}.") from None
        settings["logit_bias"] = bias
    return Sampling(**settings)


@contextmanager
def _errors_naming(given: Collection[str]) -> Iterator[None]:
    """The library's errors name its own arguments. A client knows them by the names it sent."""
    try:
        yield
    except InvalidRequest as error:
        names = {own: alias for alias, own in _ALIASES.items() if alias in given}
        names["Sampling: "] = ""
        message = _PYTHON_NAME.sub(lambda found: names.get(found[0], found[0]), str(error))
        raise InvalidRequest(message) from None


def _echo(values: dict[str, Any]) -> str:
    excluded = values.get("exclude_input_in_output", values.get("stream"))
    return "" if excluded else str(values["text_input"])


def _from_text(text: str) -> object:
    """vLLM's clients send numbers as text, which any gRPC parameter can hold."""
    if found := _NUMBER.fullmatch(text):
        return float(text) if found[1] or found[2] else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _completion_outputs(call: InferCall, echo: str, completion: Completion) -> Outputs:
    texts = {"text_output": echo + completion.text, "finish_reason": completion.finish_reason or ""}
    return {name: text_tensor(texts[name]) for name in call.outputs or texts}


def _result_outputs(result: object) -> dict[str, Array]:
    if isinstance(result, str | bytes):
        return {"text_output": text_tensor(result)}
    listed = result if isinstance(result, list | tuple) else [result]
    if all(isinstance(value, int | float | np.number | np.bool_) for value in listed):
        result = np.asarray(result)
    if hasattr(result, "__dlpack_device__"):
        return {"output": on_host(as_tensor(result))}
    return {"text_output": text_tensor(msgspec.json.encode(result, enc_hook=_plain))}


def _plain(value: Any) -> object:
    """NumPy's and PyTorch's numbers and arrays, inside a result."""
    if isinstance(plain := value.tolist() if hasattr(value, "tolist") else value, type(value)):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return plain

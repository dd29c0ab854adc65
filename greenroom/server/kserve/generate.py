"""The generate routes' plain JSON, to a call and back."""

from math import prod
from typing import Any

import msgspec

from greenroom.server.kserve.calls import InferCall, Outputs, check_count, parameters_of
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.tensors import flattened, from_values, to_json, to_values
from greenroom.server.kserve.text_models import ServedLanguage
from greenroom.server.limits import check_prompt
from greenroom_actors.config import Input
from greenroom_actors.core.errors import InvalidRequest
from greenroom_runtime.tensors.host import Array


def read_call(model: ServedModel, document: dict[str, Any], *, streamed: bool) -> InferCall:
    """A field that names an input is that input. Any other is a parameter."""
    if not model.config.inputs:
        raise InvalidRequest(
            f"The config of model {model.endpoint.model_name!r} names no inputs, so plain JSON "
            "does not say their types and shapes. Use the infer route, or name them in the config."
        )
    request_id, parameters = document.pop("id", ""), document.pop("parameters", None) or {}
    if not isinstance(request_id, str) or not isinstance(parameters, dict):
        raise InvalidRequest("id must be a string, and parameters an object.")
    check_count(fields := parameters | document)
    if streamed and isinstance(model, ServedLanguage):
        fields.setdefault("stream", True)
    given = [(spec, fields.pop(spec.name, None)) for spec in model.config.inputs]
    inputs = {spec.name: _tensor(model, spec, value) for spec, value in given if value is not None}
    return InferCall(request_id, inputs, [], fields)


def reply(model: ServedModel, call: InferCall, outputs: Outputs) -> bytes:
    """An output of one element is a value, and any other is a flat list."""
    document: dict[str, Any] = {**parameters_of(outputs), **({"id": call.id} if call.id else {})}
    document |= {
        "model_name": model.endpoint.model_name,
        "model_version": str(model.endpoint.version),
    }
    for name, array in outputs.items():
        document[name] = to_values(name, array)[0] if array.size == 1 else to_json(name, array)
    return msgspec.json.encode(document)


def _tensor(model: ServedModel, spec: Input, value: object) -> Array:
    """One row. The last variable dimension takes up the values, and any others are 1."""
    if isinstance(value, dict) and spec.data_type == "BYTES":
        value = msgspec.json.encode(value).decode()
    values = flattened(value) if isinstance(value, list) else [value]
    if spec.name == "text_input":
        check_prompt(sum(len(text) for text in values if isinstance(text, str)), model.limits)
    dims = model.shape(spec, rows=1)
    shape = [1 if size == -1 else size for size in dims]
    if variable := [axis for axis, size in enumerate(dims) if size == -1]:
        shape[variable[-1]] = len(values) // (prod(shape) or 1)
    return from_values(spec.name, spec.data_type, shape, values, model.limits)

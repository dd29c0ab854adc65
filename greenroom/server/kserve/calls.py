"""An inference request, whichever way it came."""

from collections.abc import Mapping, Sized
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from greenroom.api.tensor import InferOptions
from greenroom.server.errors import TooLarge
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import MAX_ID_LENGTH
from greenroom_actors.core.response import Response
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

MAX_TENSORS = 1024
MAX_NAME_LENGTH = 256
MAX_PARAMETER_BYTES = 16 * 2**10
MAX_TEMPLATE_BYTES = 2048
_MAX_TEMPLATES = 1024

Key = TypeVar("Key")
Outputs = dict[str, Array]  # A `Response` has parameters too.


class SharedRange(Struct, gc=False):
    """A tensor's place in shared memory."""

    region: str
    offset: int
    byte_size: int
    written: int = 0  # For an output: the bytes of the latest response.

    def parameters(self) -> dict[str, Any]:
        """As a reply describes it."""
        offset = {"shared_memory_offset": self.offset} if self.offset else {}
        return {
            "shared_memory_region": self.region,
            "shared_memory_byte_size": self.written,
            **offset,
        }


class TensorOptions(Struct):
    """What the parameters of a call's tensors ask for."""

    shared_inputs: dict[str, tuple[str, list[int], SharedRange]] = {}  # With datatypes and shapes.
    shared_outputs: dict[str, SharedRange] = {}
    class_counts: dict[str, int] = {}


class InferCall(Struct, gc=False):
    id: str
    inputs: dict[str, Array]
    outputs: list[str]  # Empty for all.
    parameters: dict[str, Any]  # Each is taken out by the code that acts on it.
    options: TensorOptions | None = None

    def take_input(self, name: str, datatype: str, shape: list[int], given: dict[str, Any]) -> bool:
        """Act on an input's parameters. Says whether its data is in shared memory."""
        if (part := _take_range(given)) is not None:
            self.options = self.options or TensorOptions()
            self.options.shared_inputs[name] = datatype, shape, part
        _check_taken(name, given)
        return part is not None

    def take_output(self, name: str, given: dict[str, Any]) -> None:
        """Act on a requested output's parameters."""
        part, count = _take_range(given), take_whole(given, "classification")
        _check_taken(name, given)
        if part is not None or count:
            self.options = self.options or TensorOptions()
            if part is not None:
                self.options.shared_outputs[name] = part
            if count:
                self.options.class_counts[name] = count

    def shared_output(self, name: str) -> SharedRange | None:
        return None if self.options is None else self.options.shared_outputs.get(name)


class CallTemplate(Struct, frozen=True, gc=False):
    """All that a request said, apart from its id and its data. Clients repeat that much."""

    inputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]  # With their sizes in bytes.
    outputs: list[str]
    parameters: dict[str, Any]
    reply_form: Any  # What else its protocol's reader gave.


def remember(templates: dict[Key, CallTemplate], key: Key, call: InferCall, form: Any) -> None:
    """Only where every input is a plain view of its bytes."""
    arrays = call.inputs.items()
    if call.options is None and all(isinstance(array.base, bytes) for _, array in arrays):
        if len(templates) >= _MAX_TEMPLATES:
            templates.clear()
        inputs = [(name, array.shape, array.dtype, array.nbytes) for name, array in arrays]
        templates[key] = CallTemplate(inputs, call.outputs, call.parameters.copy(), form)


def check_count(*lists: Sized) -> None:
    for listed in lists:
        if len(listed) > MAX_TENSORS:
            raise InvalidRequest(
                f"A request may have {MAX_TENSORS:,} inputs, and as many outputs and parameters, "
                f"but this one has {len(listed):,}."
            )


def check_name(name: str, earlier: set[str]) -> None:
    """That of an input or a requested output. It is added to `earlier`."""
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidRequest(
            f"A tensor's name has {len(name):,} characters, and the limit is {MAX_NAME_LENGTH}."
        )
    if name in earlier:
        raise InvalidRequest(f"The request names the tensor {name!r} twice.")
    earlier.add(name)


def _take_range(parameters: dict[str, Any]) -> SharedRange | None:
    if (region := parameters.pop("shared_memory_region", None)) is None:
        return None
    if not isinstance(region, str) or "shared_memory_byte_size" not in parameters:
        raise InvalidRequest("shared_memory_region must be a name, with a shared_memory_byte_size.")
    offset = take_whole(parameters, "shared_memory_offset")
    return SharedRange(region, offset, take_whole(parameters, "shared_memory_byte_size"))


def _check_taken(name: str, parameters: dict[str, Any]) -> None:
    for parameter in parameters:
        raise InvalidRequest(
            f"Tensor {name!r} has the parameter {parameter!r:.80}, which is not supported."
        )


def parameters_of(outputs: Outputs) -> Mapping[str, bool | int | str]:
    return outputs.parameters if isinstance(outputs, Response) else {}


def take_flag(parameters: dict[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := parameters.pop(name, default), bool):
        raise InvalidRequest(f"The parameter {name} must be true or false, not {value!r:.80}.")
    return value


def take_whole(parameters: dict[str, Any], name: str) -> int:
    if type(value := parameters.pop(name, 0)) is not int or not 0 <= value < 2**64:
        raise InvalidRequest(
            f"The parameter {name} must be a whole number from 0 to 2**64 - 1, not {value!r:.80}."
        )
    return value


def take_scheduling(call: InferCall, endpoint: Endpoint) -> InferOptions:
    """The options that every kind of model has."""
    options: InferOptions = {}
    # Clients' ids need not be unique, so one names its request in the trace only if it can.
    if (
        0 < len(call.id) <= MAX_ID_LENGTH
        and call.id[0] != "#"
        and not endpoint.requests.has_id(call.id)
    ):
        options["request_id"] = call.id
    if parameters := call.parameters:
        if priority := take_whole(parameters, "priority"):
            options["priority"] = priority
        if timeout_us := take_whole(parameters, "timeout"):
            options["queue_timeout"] = timeout_us / 1e6
    return options


def take_sequence(parameters: dict[str, Any], options: InferOptions) -> None:
    if isinstance(parameters.get("sequence_id"), str):
        sequence_id = parameters.pop("sequence_id")
    else:
        sequence_id = take_whole(parameters, "sequence_id")
    start, end = take_flag(parameters, "sequence_start"), take_flag(parameters, "sequence_end")
    if sequence_id or start or end:
        options.update({"sequence_id": sequence_id or None, "start": start, "end": end})


def custom_parameters(parameters: dict[str, Any]) -> bytes:
    """Those that no one has taken, as JSON for the model."""
    if len(text := msgspec.json.encode(parameters, order="sorted")) > MAX_PARAMETER_BYTES:
        raise TooLarge(
            f"The request's custom parameters hold {len(text):,} bytes, and the limit is "
            f"{MAX_PARAMETER_BYTES:,}. Send data as an input."
        )
    return text

"""An inference request, whichever way it came."""

from collections.abc import Collection, Mapping, Sized
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.api.tensor import InferOptions
from greenroom.server.errors import TooLarge
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import MAX_ID_LENGTH
from greenroom_actors.endpoint.actor import Endpoint
from greenroom_runtime.tensors.host import Array

MAX_TENSORS = 1024
MAX_NAME_LENGTH = 256
MAX_PARAMETER_BYTES = 16 * 2**10

Outputs = Mapping[str, Array]


class InferCall(Struct, gc=False):
    id: str
    inputs: dict[str, Array]
    outputs: list[str]  # Empty for all.
    parameters: dict[str, Any]  # Each is taken out by the code that acts on it.


def check_count(*lists: Sized) -> None:
    for listed in lists:
        if len(listed) > MAX_TENSORS:
            raise InvalidRequest(
                f"A request may have {MAX_TENSORS:,} inputs, and as many outputs and parameters, "
                f"but this one has {len(listed):,}."
            )


def check_tensor(name: str, earlier: Collection[str], parameters: Collection[str]) -> None:
    """Check an input or a requested output, apart from its data."""
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidRequest(
            f"A tensor's name has {len(name):,} characters, and the limit is {MAX_NAME_LENGTH}."
        )
    if name in earlier:
        raise InvalidRequest(f"The request names the tensor {name!r} twice.")
    for parameter in parameters:
        raise InvalidRequest(
            f"Tensor {name!r} has the parameter {parameter!r:.80}, which is not supported. This "
            "server has no shared memory or classification: send and ask for the data itself."
        )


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

"""The protocol's protobuf messages, in a pool apart from the one that `tritonclient` fills."""

from functools import cache
from typing import Any

from google.protobuf.message import DecodeError

from greenroom_actors.config.pbtxt.schema import add_schema, config_descriptor, message_class
from greenroom_actors.core.errors import InvalidRequest

SERVICE = "inference.GRPCInferenceService"


@cache
def message(name: str) -> Any:
    return message_class(_schema().message_types_by_name[name])


def parse(name: str, data: bytes) -> Any:
    try:
        return message(name).FromString(data)
    except DecodeError:
        raise InvalidRequest(f"The {len(data):,} bytes that came are not a {name}.") from None


@cache
def _schema() -> Any:
    return add_schema(config_descriptor().file.pool, "service_pb2")

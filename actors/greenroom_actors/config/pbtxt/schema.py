"""Triton's protobuf schema, taken from the `tritonclient` package."""

import ast
from functools import cache
from pathlib import Path
from typing import Any

from greenroom_runtime.extras import require


def _require(module: str) -> Any:
    return require(module, extra="triton", needed_for="Reading a config.pbtxt")


def text_format() -> Any:
    return _require("google.protobuf.text_format")


def json_as_text(document: str) -> str:
    """A config in Triton's JSON, as one line of protobuf text. Raises ValueError."""
    json_format = _require("google.protobuf.json_format")
    try:
        message = json_format.Parse(document, message_class(config_descriptor())())
    except json_format.ParseError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    return str(text_format().MessageToString(message, as_one_line=True))


@cache
def message_class(descriptor: Any) -> Any:
    return _require("google.protobuf.message_factory").GetMessageClass(descriptor)


@cache
def config_descriptor() -> Any:
    """The descriptor of `inference.ModelConfig`, in a pool of our own."""
    pool = _require("google.protobuf.descriptor_pool").DescriptorPool()
    return add_schema(pool, "model_config_pb2").message_types_by_name["ModelConfig"]


def add_schema(pool: Any, module: str) -> Any:
    """Add one of tritonclient's generated modules to `pool`, and give its file's descriptor.

    The module is read, not imported. Importing it would need grpc and one particular protobuf
    release, and would claim `inference.*` in the pool that the whole process shares.
    """
    generated = Path(_require("tritonclient").__path__[0], "grpc", f"{module}.py")
    for node in ast.walk(ast.parse(generated.read_bytes() if generated.is_file() else b"")):
        match node:
            case ast.Call(ast.Attribute(attr="AddSerializedFile"), [ast.Constant(bytes(schema))]):
                return pool.AddSerializedFile(schema)
    raise ImportError(f"Triton's schema is not in {generated}. Install tritonclient 2.57 or later.")

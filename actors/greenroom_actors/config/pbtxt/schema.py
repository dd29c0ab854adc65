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


@cache
def message_class(descriptor: Any) -> Any:
    return _require("google.protobuf.message_factory").GetMessageClass(descriptor)


@cache
def config_descriptor() -> Any:
    """The descriptor of `inference.ModelConfig`, in a pool of our own.

    The generated module is read, not imported. Importing it would need grpc and one particular
    protobuf release, and would claim `inference.*` in the pool that the whole process shares.
    """
    pool = _require("google.protobuf.descriptor_pool").DescriptorPool()
    generated = Path(_require("tritonclient").__path__[0], "grpc", "model_config_pb2.py")
    for node in ast.walk(ast.parse(generated.read_bytes() if generated.is_file() else b"")):
        match node:
            case ast.Call(ast.Attribute(attr="AddSerializedFile"), [ast.Constant(bytes(schema))]):
                pool.AddSerializedFile(schema)
                return pool.FindMessageTypeByName("inference.ModelConfig")
    raise ImportError(
        f"Triton's config schema is not in {generated}. Install tritonclient 2.50 or later."
    )

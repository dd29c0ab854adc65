"""The one way in which the bytes of a user's file become text."""

import json


def decode_text(data: bytes | bytearray, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a BOM, as `json.loads` reads them.

    Raises UnicodeDecodeError.
    """
    return data.decode(json.detect_encoding(data), errors)

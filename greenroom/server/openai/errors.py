"""An error in OpenAI's shape, and in the words that its clients know."""

import re
from typing import Any

from greenroom.server.errors import ErrorReply

_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# The library's errors name its own arguments. A client knows them by these names.
_HTTP_NAMES = {
    "Sampling: ": "",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "json_schema": "response_format",
    "end_id and ignore_eos": "ignore_eos",
    "initial_prompt": "prompt",
}
_OWN_NAMES = {
    "/v1/responses": {"max_new_tokens": "max_output_tokens", "json_schema": "text.format"}
}
_PYTHON_NAME = re.compile(rf"""(?<![\w"'`.])({"|".join(_HTTP_NAMES)})""")


def error_body(reply: ErrorReply, path: str = "") -> dict[str, Any]:
    message, code = reply.message, _ERROR_CODES.get(reply.status)
    if reply.status == 400:
        names = _HTTP_NAMES | _OWN_NAMES.get(path, {})
        message = _PYTHON_NAME.sub(lambda found: names[found[0]], message)
    if reply.token_limit is not None:  # LiteLLM searches for the words, LangChain for the code.
        code = "context_length_exceeded"
        asked = ""
        if tokens := reply.tokens:
            asked = (
                f" However, you requested {sum(tokens)} tokens ({tokens[0]} in the messages, "
                f"{tokens[1]} in the completion)."
            )
        message = (
            f"This model's maximum context length is {reply.token_limit} tokens.{asked} Please "
            f"reduce the length of the messages or completion. {message} ({code})"
        )
    kind = "server_error" if reply.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}

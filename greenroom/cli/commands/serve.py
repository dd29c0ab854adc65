"""`greenroom serve`."""

import argparse
import dataclasses
import logging
import math
import os
import re
import sys

from greenroom.api.llm.model import MODEL_LIMITS
from greenroom.cli.commands import count, port_number
from greenroom.cli.model_flags import add_model_flags
from greenroom.dashboard import dashboard_app
from greenroom.server.limits import ServerLimits
from greenroom.server.run.sources import choose_loader
from greenroom.triton.check import print_safely
from greenroom_actors.config import DynamicBatching
from greenroom_actors.core.errors import Error, ModelError
from greenroom_runtime.extras import require

HELP = "serve Hugging Face models, model files or a model repository over HTTP and gRPC"

KEY_VARIABLE = "GREENROOM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an embedder, reranker, classifier or language model, as a folder or an OWNER/NAME on "
        "Hugging Face; a .gguf, .onnx, .pt, .pt2 or model.py file; or a Triton model repository",
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    for kind, port in ("http", 8000), ("grpc", 8001):
        free = "0 picks a free one (default: %(default)s)"
        add(f"--{kind}-port", type=port_number, default=port, metavar="PORT", help=free)
    add("--metrics-port", type=port_number, metavar="PORT", help="serve /metrics here as well")
    add("--no-grpc", action="store_true", help="serve HTTP only")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE})")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="answer only to this Host header and local ones; may be repeated (default: local "
        "ones on loopback with no key, and otherwise any)",
    )
    add(
        "--allow-client-shm",
        action="store_true",
        help="let clients have any of this user's shared memory read and written, for tensors",
    )
    add("--dashboard", action="store_true", help="serve the dashboard at /dashboard/")
    add(
        "--grace",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="how long requests in hand get to finish after SIGTERM (default: %(default)s)",
    )
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info")
    add("--log-requests", action="store_true", help="log each HTTP request, without its content")
    add(
        "--cors-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="let pages from this origin, such as https://example.com, call the server; may be "
        "repeated, and '*' is any",
    )

    add = parser.add_argument_group("TLS, for both ports").add_argument
    add("--ssl-certfile", metavar="FILE", help="the server's certificate chain, as PEM")
    add("--ssl-keyfile", metavar="FILE", help="its private key (default: in the same file)")
    add("--ssl-ca-certs", metavar="FILE", help="admit only clients with a certificate from these")

    add = parser.add_argument_group("for a repository").add_argument
    add("--model-control", action="store_true", help="let clients load and unload its models")
    add(
        "--load-model",
        action="extend",
        nargs="*",
        metavar="NAME",
        help="start with only these models (default: all)",
    )

    add = parser.add_argument_group("for models outside a repository").add_argument
    add(
        "--name",
        action="append",
        help="what clients call it; once for each model (default: the source's own name)",
    )
    add("--device", help="cpu (the default), cuda or cuda:N")
    add("--max-batch-size", type=count, metavar="N", help="the most rows or texts in a batch")
    add(
        "--latency-target",
        type=_latency_target,
        metavar="SECONDS",
        help="size batches to answer within this time; or 1=0.1,2=0.5 for those priority levels, "
        "with the others as background work",
    )
    for name in MODEL_LIMITS:
        kind_of, unit = (_seconds, "SECONDS") if name.endswith("timeout") else (count, "N")
        add(f"--{name.replace('_', '-')}", type=kind_of, metavar=unit, help="as in gr.ModelConfig")
    add_model_flags(parser)

    add = parser.add_argument_group("limits", "See docs/reference/routes.md.").add_argument
    for limit in dataclasses.fields(ServerLimits):
        kind_of, unit = (count, "N") if limit.type is int else (_seconds, "SECONDS")
        flag = f"--{limit.name.replace('_', '-')}"
        add(flag, type=kind_of, default=limit.default, metavar=unit, help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    (log := logging.getLogger("greenroom")).setLevel(options.log_level.upper())
    if options.api_key is None:
        options.api_key = os.environ.get(KEY_VARIABLE)
    try:
        load = choose_loader(options)
        for module in "starlette", "httpunk":
            require(module, extra="http", needed_for="greenroom serve")
        if not options.no_grpc:
            for module in "google.protobuf", "tritonclient":
                require(module, extra="grpc", needed_for="greenroom serve, without --no-grpc,")
        from greenroom.server.run.server import serve

        serve(options, load, dashboard_app if options.dashboard else None)
    except Error as error:
        if isinstance(error, ModelError) and error.__cause__:
            log.error("The model did not load", exc_info=error.__cause__)
        print_safely(str(error), sys.stderr)
        return 1
    return 0


def _latency_target(text: str) -> DynamicBatching:
    try:
        if "=" not in text:
            return DynamicBatching(latency_target=float(text))
        pairs = [part.split("=") for part in text.split(",")]
        return DynamicBatching(latency_target={int(level): float(own) for level, own in pairs})
    except ValueError:
        problem = "must be seconds above 0, or levels from 1 to 16 with theirs, as in 1=0.1,2=0.5"
        raise argparse.ArgumentTypeError(f"{problem}, not {text!r}") from None


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin := text.lower().rstrip("/")):
        raise argparse.ArgumentTypeError(f"must be like https://example.com or '*', not {text!r}")
    return origin


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 10**6:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, 0 or more, not {text!r}")
    return seconds

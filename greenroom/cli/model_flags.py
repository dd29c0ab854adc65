"""The flags of `greenroom serve` that set a Hugging Face model's options.

Each is named for its field, and is None unless given, so the defaults stand in one place.
"""

import argparse
import json
import os
from typing import Any

from greenroom.backends.llm.speculation import options as speculation
from greenroom.cli.commands import count
from greenroom_actors.schedulers.generation.speculation.drafting import Speculation

_SPECULATION: dict[str, Any] = {
    "lookahead": speculation.Lookahead,
    "draft-model": speculation.DraftModel,
    "medusa": speculation.Medusa,
    "eagle": speculation.Eagle,
    "redrafter": speculation.ReDrafter,
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    about = "The defaults are those in Python. Each applies to every model that has the option."
    add = parser.add_argument_group("for Hugging Face models", about).add_argument
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="of the weights")
    add("--quantize", choices=["int8", "int4"], help="hold a language model's weights in this")
    add("--backend", choices=["auto", "native", "torch"], help="C kernels, or PyTorch alone")
    add(
        "--adapters",
        action="extend",
        nargs="+",
        type=_adapter,
        metavar="NAME=FOLDER",
        help="LoRA adapters from peft, which requests may name",
    )
    for flag, meaning in {
        "--threads": "CPU threads",
        "--max-num-tokens": "the most tokens in one step or batch",
        "--max-seq-len": "the most tokens in a text, or in a prompt and its output",
        "--max-beam-width": "the most beams that a request may ask for",
        "--tensor-parallel": "processes that share each layer",
        "--pipeline-parallel": "groups of processes that share the layers",
        "--kv-cache-max-tokens": "default: what half of the free memory holds",
        "--kv-cache-max-encoder-tokens": "the same for cross-attention",
        "--kv-cache-tokens-per-block": "the unit in which it is given out and shared",
    }.items():
        add(flag, type=count, metavar="N", help=meaning)
    add("--kv-cache-sink-tokens", type=int, metavar="N", help="first tokens that stay in sight")
    add(
        "--kv-cache-attention-windows",
        type=_windows,
        metavar="N,N,...",
        help="how many tokens each layer sees, or 'none'; a short list repeats",
    )
    add(
        "--kv-cache-reuse-prefixes",
        action=argparse.BooleanOptionalAction,
        help="share computed blocks between requests that start alike",
    )
    add(
        "--speculative",
        type=_speculation,
        metavar="KIND[:JSON]",
        help=f"one of {', '.join(_SPECULATION)}, with its fields, as in "
        """'draft-model:{"source": "owner/name"}'""",
    )


def _adapter(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise argparse.ArgumentTypeError(f"must be NAME=FOLDER, not {text!r}")
    return name, os.path.expanduser(source)


def _windows(text: str) -> list[int | None]:
    return [
        None if part.strip().lower() == "none" else count(part.strip()) for part in text.split(",")
    ]


def _speculation(text: str) -> Speculation:
    kind, _, fields = text.partition(":")
    if (made := _SPECULATION.get(kind.lower())) is None:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_SPECULATION)}, not {kind!r}")
    try:
        chosen: Speculation = made(**json.loads(fields or "{}"))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"{kind} takes its fields as a JSON object: {error}"
        ) from None
    return chosen

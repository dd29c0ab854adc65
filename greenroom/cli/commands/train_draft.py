"""`greenroom train-draft`."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from greenroom.cli.commands import count
from greenroom_actors.core.errors import ConfigError, Error
from greenroom_runtime.extras import require

HELP = "train draft heads for a language model, on the model's own output"

_OPTIONS = {"eagle": "Eagle", "eagle3": "Eagle", "medusa": "Medusa", "redrafter": "ReDrafter"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, default: int, meaning: str) -> None:
        add(flag, type=count, default=default, metavar="N", help=f"{meaning} (default {default})")

    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("output", type=Path, help="a new or empty folder for the heads")
    add("--kind", type=str.lower, choices=_OPTIONS, default="eagle", help="(default eagle)")
    add("--prompts", type=Path, metavar="FILE", help="one on each line (default: the model's own)")
    number("--samples", 1000, "answers for the model to write")
    number("--max-new-tokens", 128, "the longest answer")
    number("--epochs", 3, "passes over the answers")
    number("--draft-vocab-size", 4096, "how many of the commonest tokens a draft may use")
    add("--device", default="cpu", help="as for gr.LLM (default cpu)")
    add("--threads", type=count, metavar="N", help="CPU threads (default: PyTorch's)")
    add("--seed", type=int, default=0, metavar="N", help="for prompts and weights (default 0)")


def run(options: argparse.Namespace) -> int:
    for module in "torch", "transformers", "tqdm":
        require(module, extra="llm", needed_for="greenroom train-draft")
    try:
        agreement = _train(options)
    except Error as error:
        print(error, file=sys.stderr)
        return 1
    print(f"The first draft token is the model's own at {agreement:.0%} of held-out positions.")
    heads = f"gr.{_OPTIONS[options.kind]}({str(options.output)!r})"
    print(f"Use it with gr.LLM({options.model!r}, speculative={heads}).")
    return 0


def _train(options: argparse.Namespace) -> float:
    import torch
    from tqdm import tqdm

    from greenroom.backends.llm.heads.base import Heads
    from greenroom.backends.llm.heads.eagle_network import Eagle3Heads, EagleHeads
    from greenroom.backends.llm.heads.medusa import MedusaHeads
    from greenroom.backends.llm.heads.redrafter import ReDrafterHeads
    from greenroom.backends.llm.speculation.choices import DEFAULT_CHOICES, choice_tree
    from greenroom.tools.train_draft.corpus import Writing, write_texts
    from greenroom.tools.train_draft.distil import SHORTEST_ANSWER, Distiller
    from greenroom.tools.train_draft.prompts import read_prompts

    kinds: dict[str, type[Heads]] = {
        "eagle": EagleHeads,
        "eagle3": Eagle3Heads,
        "medusa": MedusaHeads,
        "redrafter": ReDrafterHeads,
    }
    kind, widest = kinds[options.kind], max(choice_tree(DEFAULT_CHOICES).top_ks)
    for flag, given, least, why in (
        ("--samples", options.samples, 2, "one answer is held out"),
        (
            "--max-new-tokens",
            options.max_new_tokens,
            SHORTEST_ANSWER,
            "shorter answers are dropped",
        ),
        ("--draft-vocab-size", options.draft_vocab_size, widest, "the default tree takes so many"),
    ):
        if given < least:
            raise ConfigError(f"{flag} is {given}, and must be {least} or more, since {why}.")
    writing = Writing(
        samples=options.samples,
        max_new_tokens=options.max_new_tokens,
        prompts=read_prompts(options.prompts) if options.prompts else (),
        seed=options.seed,
    )
    _claim(options.output)
    with tqdm(total=options.samples, desc="Writing", unit="answer") as bar:
        llm = {"device": options.device, "threads": options.threads}
        teacher, texts = asyncio.run(write_texts(options.model, kind, writing, bar.update, **llm))
    if options.threads:
        torch.set_num_threads(options.threads)
    distiller = Distiller(kind, teacher, texts, options.draft_vocab_size, options.seed)
    with tqdm(total=distiller.steps(options.epochs), desc="Training", unit="step") as bar:
        for loss in distiller.train(options.epochs):
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            bar.update()
    distiller.save(options.output, options.model)
    return distiller.agreement()


def _claim(folder: Path) -> None:
    """Before the work, so that none is lost, and so that no model's own files are overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty. Name a new folder for the heads.")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written to: {error.strerror}.") from None

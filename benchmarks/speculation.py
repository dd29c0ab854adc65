"""Speculative decoding against plain decoding, and against transformers' own.

Output is greedy, the time includes reading the prompt, and no prefix is reused. Contenders take
turns on each prompt, with every core, and must give the same tokens. The external draft is the
plain output with a wrong token half-way.

    python benchmarks/speculation.py
    python benchmarks/speculation.py --texts open load --medusa heads/ --modes --no-peers
    python benchmarks/speculation.py --model HuggingFaceTB/SmolLM2-360M-Instruct \\
        --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import dataclasses
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import greenroom as gr
import harness
from speculation_texts import TEXTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = "lookahead", "external"
HEADS = {
    "medusa": gr.Medusa,
    "redrafter": gr.ReDrafter,
    "eagle": gr.Eagle,
    "eagle-dynamic": partial(gr.Eagle, dynamic=True),
}
FIXED = "draft model, not adaptive"
PEERS = {"transformers, prompt lookup": "lookahead", "transformers, assisted": "draft model"}
SETTLE_SECONDS = 0.05  # Idle threads spin for a moment after a run.

_run = None  # In a contender's process: from (prompts, options, new tokens) to outputs and counts.


def start_greenroom(model, quantize, speculative=None):
    global _run
    loop, engine = asyncio.new_event_loop(), gr.Engine()
    loop.run_until_complete(engine.start())
    cache = gr.KVCache(reuse_prefixes=False)
    source = gr.LLM(model, quantize=quantize, speculative=speculative, kv_cache=cache)
    llm = loop.run_until_complete(engine.load("m", source))

    async def run(prompts, options, count):
        sampling, before = gr.Sampling(max_new_tokens=count, temperature=0), counts()
        results = await asyncio.gather(
            *(llm.generate(p, sampling, speculative=own) for p, own in zip(prompts, options))
        )
        added = {name: total - before[name] for name, total in counts().items()}
        return [result.token_ids for result in results], added

    def counts():
        stats = engine.stats().models["m"].generation
        return {
            "steps": stats.draft_steps,
            "drafts": stats.draft_tokens,
            "accepted": stats.accepted_tokens,
        }

    _run = lambda *work: loop.run_until_complete(run(*work))  # noqa: E731


def start_transformers(model, draft_model):
    global _run
    import torch
    from transformers import AutoModelForCausalLM

    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    target = load(model)
    ways = {
        "lookup": {"prompt_lookup_num_tokens": 10},
        "assisted": {"assistant_model": draft_model and load(draft_model)},
    }

    @torch.inference_mode()
    def run(prompts, options, count):
        (prompt,), (way,) = prompts, options
        ids = torch.tensor([prompt])
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **ways[way],
        )
        return [output[0, len(prompt) :][:count].tolist()], {}

    _run = run


def timed(*work):
    began = time.perf_counter()
    outputs, counts = _run(*work)
    seconds = time.perf_counter() - began
    time.sleep(SETTLE_SECONDS)
    return outputs, counts | {"seconds": seconds, "tokens": sum(map(len, outputs))}


def choose_contenders(arguments):
    """By name: what starts its process, which several may share, and each request's option."""
    plain = partial(start_greenroom, arguments.model, arguments.quantize)
    chosen = {"plain": (plain, None)}
    if "lookahead" in arguments.modes:
        chosen["lookahead"] = plain, gr.Lookahead()
    if "external" in arguments.modes:
        chosen["external"] = plain, gr.Draft([])
        chosen["external, not adaptive"] = plain, gr.Draft([], adaptive=False)
    for name, kind in HEADS.items():
        if folder := vars(arguments)[name]:
            chosen[name] = partial(plain, kind(folder)), None
    if arguments.draft_model:
        loaded = partial(plain, draft := gr.DraftModel(arguments.draft_model))
        chosen["draft model"] = loaded, None
        chosen[FIXED] = loaded, dataclasses.replace(draft, adaptive=False)
    if arguments.peers:
        theirs = partial(start_transformers, arguments.model, arguments.draft_model)
        for (name, ours), way in zip(PEERS.items(), ["lookup", "assisted"]):
            if ours in chosen:
                chosen[name] = theirs, way
    return chosen


def half_right(output, like):
    half = len(output) // 2
    return dataclasses.replace(like, tokens=[*output[:half], output[half] ^ 1, *output[half + 1 :]])


def race(contenders, prompts, count):
    """For prompts that arrive together: each contender's outputs and counts in each round."""

    def run(name, options=None):
        process, option = contenders[name]
        return process.submit(timed, prompts, options or [option] * len(prompts), count).result()

    runs = {name: partial(run, name) for name in contenders}
    external = {name: own for name, (_, own) in contenders.items() if isinstance(own, gr.Draft)}
    outputs = run("plain")[0] if external else []
    for name, like in external.items():
        runs[name] = partial(run, name, [half_right(output, like) for output in outputs])
    return harness.interleave(runs, rounds=3)


def figures(runs):
    """Of one contender's round."""
    total = sum((Counter(counts) for _, counts in runs), Counter())
    speed, steps = total["tokens"] / total["seconds"], total["tokens"] - total["accepted"]
    if "steps" not in runs[0][1]:  # A peer.
        return {"tokens/s": speed}
    return {
        "tokens/s": speed,
        "tokens/step": total["tokens"] / steps,
        "accepted length": 1 + total["accepted"] / max(total["steps"], 1),
        "drafts/step": total["drafts"] / steps,
    }


def print_speedups(samples):
    speeds = partial(harness.ratios, samples, figure="tokens/s")
    for name in samples:
        if name not in ("plain", *PEERS):
            harness.print_median(f"{name} over plain", speeds(name, "plain"))
    for peer, name in PEERS.items():
        if peer in samples:
            harness.print_median(f"{name} over {peer}", speeds(name, peer))


def compare(title, text, contenders, prompts):
    _, count, together = TEXTS[text]
    if together:  # Transformers speculates for one request at a time.
        contenders = {name: own for name, own in contenders.items() if name not in PEERS}
    groups = [prompts] if together else [[prompt] for prompt in prompts]
    races = [race(contenders, group, count) for group in groups]
    samples = {name: [*map(figures, zip(*(r[name] for r in races)))] for name in contenders}
    harness.report(title, samples, "tokens/s", ["plain"])
    differing = [
        name
        for name in contenders
        if any(outputs != r["plain"][0][0] for r in races for outputs, _ in r[name])
    ]
    print(f"\nGave other tokens than plain decoding: {', '.join(differing) or 'none'}")
    print_speedups(samples)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="one with a chat template")
    parser.add_argument(
        "--modes", nargs="*", choices=MODES, default=MODES, help="of those with no weights"
    )
    parser.add_argument("--quantize", choices=["int8", "int4"], help="the peers stay in float32")
    parser.add_argument("--draft-model")
    for name in HEADS:
        parser.add_argument(
            f"--{name}", dest=name, metavar="FOLDER", help="heads trained for the model"
        )
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
    parser.add_argument("--prompts", type=int, help="use only the first few of each text's")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args()


def main() -> None:
    from transformers import AutoTokenizer

    arguments = parse_arguments()
    chosen, tokenizer = choose_contenders(arguments), AutoTokenizer.from_pretrained(arguments.model)

    def encode(question):
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    print(harness.machine())
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {
            start: stack.enter_context(ProcessPoolExecutor(1, context))
            for start in dict.fromkeys(start for start, _ in chosen.values())
        }
        for started in [process.submit(start) for start, process in processes.items()]:
            started.result()
        contenders = {name: (processes[start], own) for name, (start, own) in chosen.items()}
        for process, option in contenders.values():
            process.submit(timed, [encode("Hello!")], [option], 8).result()
        for text in arguments.texts:
            prompts = [*map(encode, TEXTS[text][0][: arguments.prompts])]
            compare(f"{arguments.model}, {text}", text, contenders, prompts)


if __name__ == "__main__":
    main()

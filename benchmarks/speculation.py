"""Speculative decoding against plain decoding, and against transformers' own, in float32.

Output is greedy, the time includes reading the prompt, and no prefix is reused. Each contender has
a process of its own and every core. They take turns, and must give the same tokens.

    python benchmarks/speculation.py
    python benchmarks/speculation.py --texts open load --medusa heads/ --no-peers
    python benchmarks/speculation.py --model HuggingFaceTB/SmolLM2-360M-Instruct \\
        --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import greenroom as gr
import harness
from speculation_texts import TEXTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = {
    "medusa": gr.Medusa,
    "redrafter": gr.ReDrafter,
    "eagle": gr.Eagle,
    "eagle-dynamic": partial(gr.Eagle, dynamic=True),
}
SETTLE_SECONDS = 0.2  # Idle threads spin for a moment after a run.

_run = None  # In a contender's process: from (prompts, new tokens, together) to outputs and counts.


def start_greenroom(model, speculative):
    global _run
    loop, engine = asyncio.new_event_loop(), gr.Engine()
    loop.run_until_complete(engine.start())
    source = gr.LLM(model, speculative=speculative, kv_cache=gr.KVCache(reuse_prefixes=False))
    llm = loop.run_until_complete(engine.load("m", source))

    async def run(prompts, count, together):
        sampling, before = gr.Sampling(max_new_tokens=count, temperature=0), counts()
        calls = [llm.generate(prompt, sampling) for prompt in prompts]
        results = await asyncio.gather(*calls) if together else [await call for call in calls]
        return [r.token_ids for r in results], [a - b for a, b in zip(counts(), before)]

    def counts():
        stats = engine.stats().models["m"].generation
        return stats.draft_steps, stats.draft_tokens, stats.accepted_tokens

    _run = lambda *work: loop.run_until_complete(run(*work))  # noqa: E731


def start_transformers(model, draft_model=None, **options):
    global _run
    import torch
    from transformers import AutoModelForCausalLM

    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    target = load(model)
    if draft_model:
        options["assistant_model"] = load(draft_model)

    def generate(prompt, count):
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            output = target.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                **options,
            )
        return output[0, len(prompt) :][:count].tolist()

    _run = lambda prompts, count, _: ([generate(p, count) for p in prompts], None)  # noqa: E731


def timed(*work):
    began = time.perf_counter()
    outputs, counts = _run(*work)
    return outputs, counts, time.perf_counter() - began


def measure(process, work, outputs):
    outputs[:], counts, seconds = process.submit(timed, *work).result()
    time.sleep(SETTLE_SECONDS)
    tokens = sum(map(len, outputs))
    if counts is None:
        return {"tokens/s": tokens / seconds}
    steps, drafts, accepted = counts
    return {
        "tokens/s": tokens / seconds,
        "tokens/step": tokens / (tokens - accepted),
        "accepted length": 1 + accepted / max(steps, 1),
        "drafts/step": drafts / (tokens - accepted),
    }


def contenders(arguments):
    """(ours, the peers), each by name."""
    modes = {"plain": None, "lookahead": gr.Lookahead()}
    modes |= {name: kind(path) for name, kind in HEADS.items() if (path := vars(arguments)[name])}
    peers = {"transformers, prompt lookup": {"prompt_lookup_num_tokens": 10}}
    if arguments.draft_model:
        modes["draft model"] = gr.DraftModel(arguments.draft_model)
        peers["transformers, assisted"] = {"draft_model": arguments.draft_model}
    ours = {name: partial(start_greenroom, arguments.model, mode) for name, mode in modes.items()}
    theirs = {name: partial(start_transformers, arguments.model, **o) for name, o in peers.items()}
    return ours, theirs if arguments.peers else {}


def judge(text, samples, ours, peers):
    speeds = partial(harness.ratios, samples, figure="tokens/s")
    for name in ours:
        if name != "plain":
            harness.print_target(f"{name} over plain", speeds(name, "plain"), 0.95)
    if text == "repeating":
        harness.print_target("lookahead over plain", speeds("lookahead", "plain"), 2)
    if text == "open" and (heads := [name for name in HEADS if name in ours]):
        best = harness.best(samples, heads, "tokens/s")
        harness.print_target(f"{best} over plain", speeds(best, "plain"), 1.3)
    for name, peer in zip(["lookahead", "draft model"], peers):
        harness.print_target(f"{name} over {peer}", speeds(name, peer), 1)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="one with a chat template")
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
    ours, peers = contenders(arguments)
    template = partial(
        AutoTokenizer.from_pretrained(arguments.model).apply_chat_template,
        add_generation_prompt=True,
        return_dict=False,
    )
    print(harness.machine())
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in ours | peers
        }
        for started in [processes[name].submit(start) for name, start in (ours | peers).items()]:
            started.result()
        for process in processes.values():
            measure(process, ([template([{"role": "user", "content": "Hello!"}])], 8, False), [])
        for text in arguments.texts:
            questions, count, together = TEXTS[text]
            questions = questions[: arguments.prompts]
            work = [template([{"role": "user", "content": q}]) for q in questions], count, together
            rivals = {} if together else peers  # Theirs takes one request at a time.
            outputs = {name: [] for name in ours | rivals}
            runs = {
                name: partial(measure, processes[name], work, outputs[name]) for name in outputs
            }
            samples = harness.interleave(runs, rounds=3)
            harness.report(f"{arguments.model}, {text}", samples, "tokens/s", ["plain"])
            differing = [name for name in outputs if outputs[name] != outputs["plain"]]
            print(f"\nGave other tokens than plain decoding: {', '.join(differing) or 'none'}")
            judge(text, samples, ours, rivals)


if __name__ == "__main__":
    main()

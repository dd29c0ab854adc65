"""Eight LoRA adapters in one batch, against the base model and against peft's mixed batches.

Requests take the adapters in turn. Output is greedy and in float32, the time includes reading the
prompts, and no prefix is reused. The adapters are random, which makes no difference to their speed.

    python benchmarks/adapters.py
    python benchmarks/adapters.py --requests 32 --no-peers
"""

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

import greenroom as gr
import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS, PROMPT_TOKENS, NEW_TOKENS = 8, 32, 32
KINDS = {
    "rank 8 on q and v": {"r": 8},  # peft's default.
    "rank 16 on every layer": {"r": 16, "target_modules": "all-linear"},
}
BASE = "base model"


def make_adapters(source, folder):
    """peft's model, which has them all, and their names by kind."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    names = {kind: [f"{k}-{n}" for n in range(ADAPTERS)] for k, kind in enumerate(KINDS)}
    configs = [(name, peft.LoraConfig(**KINDS[kind])) for kind in KINDS for name in names[kind]]
    model = peft.get_peft_model(model, configs[0][1], configs[0][0])
    for name, config in configs[1:]:
        model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.02)
    model.save_pretrained(folder)
    return model.eval(), names


def run_greenroom(llm, loop, prompts, names):
    sampling = gr.Sampling(max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)

    async def run():
        calls = (llm.generate(text, sampling, adapter=name) for text, name in zip(prompts, names))
        return [result.token_ids for result in await asyncio.gather(*calls)]

    return loop.run_until_complete(run())


def run_peft(model, prompts, names):
    import torch

    ids = torch.tensor(prompts)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    with torch.inference_mode():
        out = model.generate(ids, attention_mask=ids >= 0, adapter_names=names, **options)
    return out[:, PROMPT_TOKENS:].tolist()


def timed(run, outputs, key):
    began = time.perf_counter()
    outputs[key] = run()
    return {"tokens/s": sum(map(len, outputs[key])) / (time.perf_counter() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    loop, engine = asyncio.new_event_loop(), gr.Engine()
    loop.run_until_complete(engine.start())
    with tempfile.TemporaryDirectory() as folder:
        peer, by_kind = make_adapters(arguments.model, folder)
        folders = {name: Path(folder, name) for names in by_kind.values() for name in names}
        model = gr.LLM(arguments.model, adapters=folders, kv_cache=gr.KVCache(reuse_prefixes=False))
        llm = loop.run_until_complete(engine.load("m", model))
    for count in arguments.requests:
        prompts = [[1000 + 97 * row + 13 * n for n in range(PROMPT_TOKENS)] for row in range(count)]
        runs, outputs = {BASE: partial(run_greenroom, llm, loop, prompts, [None] * count)}, {}
        for kind, own in by_kind.items():
            names = [own[row % ADAPTERS] for row in range(count)]
            runs[kind] = partial(run_greenroom, llm, loop, prompts, names)
            if not arguments.no_peers:
                runs[f"peft, {kind}"] = partial(run_peft, peer, prompts, names)
        contenders = {name: partial(timed, run, outputs, name) for name, run in runs.items()}
        samples = harness.interleave(contenders)
        harness.report(f"{count} requests at once", samples, "tokens/s", [BASE])
        for kind in () if arguments.no_peers else KINDS:
            same = sum(map(list.__eq__, outputs[kind], outputs[f"peft, {kind}"]))
            print(f"{kind}: {same} of {count} outputs are peft's, token for token.")
    loop.run_until_complete(engine.aclose())


if __name__ == "__main__":
    main()

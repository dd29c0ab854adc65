"""Quantised weights beside llama.cpp, on a CPU: speed, quality, and what loading takes.

    python benchmarks/quantization.py --llama-cpp path/to/llama.cpp/build/bin
    python benchmarks/quantization.py --llama-cpp ... stream prompt --only int8 Q8_0

llama.cpp is timed by its own programs, which neither sample nor serve. greenroom is timed through
`generate`. Both use every core. Build llama.cpp for this CPU: some packages of it use only SSE.
"""

import argparse
import asyncio
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import greenroom as gr
import harness
from to_gguf import write_gguf

OURS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
KINDS = "BF16", "Q8_0", "Q4_0", "Q4_K_M"
NAMES = [*OURS, *KINDS, "file:Q4_0", "file:Q4_K_M"]  # The last are greenroom on llama.cpp's files.
# Requests, and the prompt tokens and new tokens of each.
WORKLOADS = {"stream": (1, 1, 128), "prompt": (1, 900, 1), "crowd": (32, 136, 52)}
PARTS = *WORKLOADS, "shared", "delay", "quality", "loading"
CHUNK, CHUNKS = 512, int(os.environ.get("CHUNKS", 24))  # Of text, for perplexity.
THREADS = torch.get_num_threads()

LOAD = """
import json, re, sys, time
began = time.perf_counter()
import greenroom as gr, torch
from transformers import AutoTokenizer, LlamaForCausalLM
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
imported, before = time.perf_counter(), megabytes("VmRSS")
with gr.Engine().sync as engine:
    llm = engine.load("m", gr.LLM(sys.argv[1], **json.loads(sys.argv[2])))
    llm.generate("Hello", gr.Sampling(max_new_tokens=1))
    print(json.dumps({
        "imports, s": imported - began,
        "then to a token, s": time.perf_counter() - imported,
        "peak MB over the imports": megabytes("VmHWM") - before,
    }))
"""


def output_of(*command) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def new_prompt(length: int) -> list[int]:
    return random.choices(range(100, 40_000), k=length)


def exactly(count: int, **options) -> gr.Sampling:
    return gr.Sampling(max_new_tokens=count, temperature=0, ignore_eos=True, **options)


class LlamaCpp:
    def __init__(self, programs: Path, file: Path) -> None:
        self.programs, self.file = programs, file

    def run(self, program: str, *options) -> str:
        return output_of(self.programs / program, "-m", self.file, "-t", THREADS, *options)

    def rate(self, workload: str) -> float:
        requests, prompt, new = WORKLOADS[workload]
        if requests == 1:  # With flash attention or without, whichever is quicker.
            sizes = ("-p", prompt, "-n", 0, "--no-warmup") if new == 1 else ("-p", 0, "-n", new)
            printed = self.run("llama-bench", *sizes, "-fa", "0,1", "-r", 1, "-o", "jsonl")
            return max(map(float, re.findall(r'"avg_ts": ([\d.]+)', printed)))
        sizes = "-npl", requests, "-npp", prompt, "-ntg", new - 1, "-c", requests * 256
        printed = self.run("llama-batched-bench", *sizes, "-fa", "off", "--output-format", "jsonl")
        return requests * new / float(re.search(r'"t": ([\d.]+)', printed)[1])

    def perplexity(self, text: Path, _) -> float:
        sizes = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS
        printed = self.run("llama-perplexity", "-f", text, "--no-escape", *sizes, "-fa", "off")
        return float(re.search(r"PPL = ([\d.]+)", printed)[1])


class Greenroom:
    def __init__(self, source, options: dict, runner: asyncio.Runner, engine: gr.Engine) -> None:
        model = gr.LLM(source, kv_cache=gr.KVCache(reuse_prefixes=False), **options)
        self.run = runner.run
        self.llm = self.run(engine.load(f"m{len(engine.stats().models)}", model))
        self.run(self.all_at_once(2, 20, 4))

    async def all_at_once(self, requests: int, prompt: int, new: int) -> float:
        began = time.perf_counter()
        calls = (self.llm.generate(new_prompt(prompt), exactly(new)) for _ in range(requests))
        await asyncio.gather(*calls)
        return time.perf_counter() - began

    def rate(self, workload: str) -> float:
        requests, prompt, new = sizes = WORKLOADS[workload]
        return requests * (prompt if new == 1 else new) / self.run(self.all_at_once(*sizes))

    async def delays(self) -> harness.Figures:
        """Until the first token for a prompt of 128."""
        alone = await self.all_at_once(1, 128, 1)
        streams = asyncio.create_task(self.all_at_once(8, 1, 40))
        await self.all_at_once(1, 1, 10)
        beside = await self.all_at_once(1, 128, 1)
        assert not streams.done()
        await streams
        return {"alone, ms": 1000 * alone, "beside 8 streams, ms": 1000 * beside}

    def perplexity(self, _, tokens: list[int]) -> float:
        """As llama-perplexity has it: over the second half of each chunk."""
        scores = []
        for start in range(0, CHUNK * CHUNKS, CHUNK):
            call = self.llm.generate(
                tokens[start : start + CHUNK], exactly(1, prompt_logprobs=True)
            )
            scores += self.run(call).prompt_logprobs[CHUNK // 2 + 1 :]
        return math.exp(-sum(scores) / len(scores))


def make_files(model: str, programs: Path, folder: Path) -> dict[str, Path]:
    files = {kind: folder / f"{Path(model).name}-{kind}.gguf" for kind in KINDS}
    if not files["BF16"].exists():
        weights = transformers.AutoModelForCausalLM.from_pretrained(model)
        write_gguf(files["BF16"], weights, transformers.AutoTokenizer.from_pretrained(model))
    for kind, file in files.items():
        if not file.exists():
            output_of(programs / "llama-quantize", files["BF16"], file, kind)
    return files


def bandwidth() -> float:
    """The bytes a second that all the cores read from memory, at best."""
    data, seconds = torch.ones(2**27), []
    for _ in range(10):
        began = time.perf_counter()
        data.sum()
        seconds.append(time.perf_counter() - began)
    return data.nbytes / min(seconds)


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def speed(contender, workload: str) -> harness.Figures:
    time.sleep(0.2)  # Idle threads spin for a moment after a run.
    return {"tokens/s": contender.rate(workload)}


def shared(contender) -> harness.Figures:
    alone = contender.rate("stream")
    with busy_core():
        beside = contender.rate("stream")
    return {"alone": alone, "beside a busy process": beside, "share": beside / alone}


def loading(source, options: dict) -> harness.Figures:
    printed = output_of(sys.executable, "-c", LOAD, source, json.dumps(options))
    return json.loads(printed.splitlines()[0])


def measure(part: str, contenders: dict, files: dict[str, Path], model: str, rounds: int) -> None:
    def in_turns(function, kind=object, rounds=rounds) -> harness.Samples:
        runs = {n: partial(function, c) for n, c in contenders.items() if isinstance(c, kind)}
        return harness.interleave(runs, rounds)

    if part in WORKLOADS:
        samples = in_turns(partial(speed, workload=part))
        bases = [name for name in ("Q8_0", "Q4_0") if name in samples]
        harness.report(part, samples, "tokens/s", bases)
    if part == "stream":
        most = bandwidth()
        print(f"\nMemory gives {most / 1e9:.1f} GB/s. The share that reads weights:")
        for name, kind in zip(OURS, ("BF16", "BF16", "Q8_0", "Q4_0")):  # The same sizes.
            if name in samples:
                rate = harness.typical(samples, name, "tokens/s")
                print(f"{name}: {rate * files[kind].stat().st_size / most:.2f}")
    if part == "shared":
        harness.report("One stream, in tokens/s", in_turns(shared))
    if part == "delay":
        harness.report("First token", in_turns(lambda ours: ours.run(ours.delays()), Greenroom))
    if part == "quality":
        text = "".join(topics[name] for name in sorted(topics))  # Python's language reference.
        (file := files["BF16"].with_name("text.txt")).write_text(text)
        tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
        rows = [[name, f"{each.perplexity(file, tokens):.3f}"] for name, each in contenders.items()]
        harness.print_table("Quality", ["", "perplexity"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--folder", type=Path, help="to keep the GGUF files in")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    parts = options.parts or PARTS
    print(f"{options.model}. {harness.machine()}")
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = make_files(options.model, options.llama_cpp, folder)
        ours = {name: (options.model, own) for name, own in OURS.items()}
        ours |= {f"file:{kind}": (file, {}) for kind, file in files.items()}
        if "loading" in parts:
            runs = {name: partial(loading, *ours[name]) for name in options.only if name in ours}
            harness.report("Loading", harness.interleave(runs, options.rounds))
            print({kind: f"{file.stat().st_size / 1e6:.0f} MB" for kind, file in files.items()})
        if not (parts := [part for part in parts if part != "loading"]):
            return
        runner, engine = stack.enter_context(asyncio.Runner()), gr.Engine()
        runner.run(engine.start())
        stack.callback(lambda: runner.run(engine.aclose()))
        contenders = {
            name: Greenroom(*ours[name], runner, engine)
            if name in ours
            else LlamaCpp(options.llama_cpp, files[name])
            for name in options.only
        }
        for part in parts:
            measure(part, contenders, files, options.model, options.rounds)


if __name__ == "__main__":
    main()

"""What ranks and hand-overs cost, on SmolLM2-135M-Instruct in float32.

python benchmarks/parallel.py ranks       # split over two processes, against whole
python benchmarks/parallel.py handover    # prefill and decode apart, against together
"""

import argparse
import asyncio
import random
import time
from functools import partial
from itertools import pairwise
from statistics import median

import psutil
import transformers

import greenroom as gr
import harness
from generation import load_workload
from generation_contenders import MODEL

LAYOUTS = {
    "whole, 1 thread": {"threads": 1},
    "whole, 2 threads": {"threads": 2},
    "tensor_parallel=2": {"threads": 1, "tensor_parallel": 2},
    "pipeline_parallel=2": {"threads": 1, "pipeline_parallel": 2},
}
NO_REUSE = gr.KVCache(reuse_prefixes=False)
LONG_PROMPT = 512


def greedy(count: int) -> gr.Sampling:
    return gr.Sampling(max_new_tokens=count, temperature=0, ignore_eos=True)


def private_mb(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


async def ranks(engine: gr.Engine):
    requests, outputs, memory = load_workload(None)[::4], {}, {}
    requests = [(prompt, 16 + 8 * (n % 4)) for n, (prompt, _) in enumerate(requests)]

    async def measure(name: str) -> harness.Figures:
        llm, began = engine[name], time.perf_counter()
        results = await asyncio.gather(*(llm.generate(p, greedy(n)) for p, n in requests))
        rate = sum(count for _, count in requests) / (time.perf_counter() - began)
        outputs[name], began = [result.token_ids for result in results], time.perf_counter()
        await llm.generate([100], greedy(16))
        return {"tokens/s": rate, "alone, ms a token": (time.perf_counter() - began) * 1000 / 16}

    own = psutil.Process()
    await engine.load("imports", gr.LLM(MODEL))
    await engine.unload("imports")
    for name, options in LAYOUTS.items():
        before, others = private_mb(own), set(own.children())
        await engine.load(name, gr.LLM(MODEL, kv_cache=NO_REUSE, **options))
        followers = sum(map(private_mb, set(own.children()) - others))
        memory[name] = private_mb(own) - before, followers

    def report(samples: harness.Samples) -> None:
        harness.report("Ranks", samples, "tokens/s", ["whole, 1 thread"])
        first = outputs["whole, 1 thread"]
        harness.print_table(
            "Once loaded",
            ["", "this process grew, MB", "the other rank, MB", f"same tokens, of {len(first)}"],
            [[n, *memory[n], sum(a == b for a, b in zip(outputs[n], first))] for n in LAYOUTS],
        )

    return {name: partial(measure, name) for name in LAYOUTS}, report


async def handover(engine: gr.Engine):
    """Four streams decode while three long prompts arrive. Both ways have two cores in all."""
    threads = {"together": 2, "prefill": 1, "decode": 1}
    together, prefill, decode = [
        await engine.load(name, gr.LLM(MODEL, threads=count, kv_cache=NO_REUSE))
        for name, count in threads.items()
    ]
    prompts = [random.Random(n).choices(range(100, 40_000), k=LONG_PROMPT) for n in range(3)]

    async def apart(prompt: list[int], sampling: gr.Sampling):
        return await decode.generate(await prefill.prefill(prompt, sampling))

    async def timed(call) -> float:
        began = time.perf_counter()
        await call
        return (time.perf_counter() - began) * 1000

    async def measure(llm, generate) -> harness.Figures:
        gaps: list[float] = []

        async def listen(token: int) -> None:
            async with llm.stream([token], greedy(1000)) as chunks:
                times = []
                async for _ in chunks:
                    times.append(time.perf_counter())
                    if arrivals.done():
                        break
            gaps.extend((b - a) * 1000 for a, b in pairwise(times))

        async def arrive() -> list[float]:
            await asyncio.sleep(0.2)
            return [await timed(generate(prompt, greedy(2))) for prompt in prompts]

        arrivals = asyncio.create_task(arrive())
        await asyncio.gather(*map(listen, range(100, 104)))
        return {
            "worst gap, ms": max(gaps),
            "median gap, ms": median(gaps),
            "long prompt to 2 tokens, ms": median(await arrivals),
        }

    async def alone() -> harness.Figures:
        whole = await timed(prefill.generate(prompts[0], greedy(1)))
        packed = asyncio.ensure_future(prefill.prefill(prompts[0], greedy(2)))
        packing = await timed(packed)
        return {
            "prompt, ms": whole,
            "one step, ms": await timed(decode.generate([100], greedy(1))),
            "prefill(), ms": packing,
            "generate(handover), ms": await timed(decode.generate(packed.result())),
            "MB": len(packed.result().data) / 1e6,
        }

    def report(samples: harness.Samples) -> None:
        harness.report(f"One {LONG_PROMPT}-token prompt, 1 thread", {"alone": samples.pop("alone")})
        harness.report("Streams beside long prompts", samples, "worst gap, ms", ["together"])

    return {
        "together": partial(measure, together, together.generate),
        "apart": partial(measure, decode, apart),
        "alone": alone,
    }, report


def run(section) -> None:
    with asyncio.Runner() as runner:
        runner.run((engine := gr.Engine()).start())
        contenders, report = runner.run(section(engine))
        runs = {name: lambda run=run: runner.run(run()) for name, run in contenders.items()}
        samples = harness.interleave(runs, rounds=5)
        runner.run(engine.aclose())
    report(samples)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    sections = {"ranks": ranks, "handover": handover}
    parser.add_argument("section", nargs="?", choices=sections, help="both, unless one is named")
    chosen = parser.parse_args().section
    transformers.logging.disable_progress_bar()
    print(harness.machine())
    for name in [chosen] if chosen else sections:
        run(sections[name])


if __name__ == "__main__":
    main()

"""Decoding and embedding on a GPU, beside transformers and sentence-transformers.

The weights are random, in the sizes of Llama 3.2 1B and bert-base, so nothing is downloaded. With
`--device cpu` they are tiny, which only shows that this script runs.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import harness

# isort: split
import numpy as np
import torch
import transformers as tf

import greenroom as gr

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 1005}
TINY |= {"num_attention_heads": 2}
WORDS = [f"w{number}" for number in range(1000)]
ROUNDS = 2

failures: list[str] = []


def compare(title: str, unit: str, amount: int, runs: dict[str, Callable[[], object]]) -> float:
    """Gives greenroom's rate. A contender that fails is reported, and the others go on."""

    def timed(run: Callable[[], object]) -> harness.Figures:
        began = time.perf_counter()
        run()
        return {unit: amount / (time.perf_counter() - began)}

    for name, run in list(runs.items()):
        try:
            run()  # Compiles kernels and captures graphs.
        except Exception:
            traceback.print_exc()
            failures.append(f"{title}: {name}")
            del runs[name]
    samples = harness.interleave({name: partial(timed, run) for name, run in runs.items()}, ROUNDS)
    harness.report(title, samples, unit, [name for name in runs if name != "greenroom"])
    return harness.typical(samples, "greenroom", unit) if "greenroom" in runs else 0


@contextmanager
def serving(model: object) -> Iterator[tuple[asyncio.Runner, object]]:
    with asyncio.Runner() as runner:
        runner.run((engine := gr.Engine()).start())
        try:
            yield runner, runner.run(engine.load("m", model))
        finally:
            for model_stats in engine.stats().models.values():
                print(f"Fast paths: {model_stats.fast_paths}", flush=True)
            runner.run(engine.aclose())


def bandwidth(device: str) -> float:
    """Bytes a second that a large copy reads and writes."""
    source = torch.zeros(2**20 if device == "cpu" else 2**30, dtype=torch.uint8, device=device)
    target = source.clone()
    target[0].item()
    began = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()
    return 20 * 2 * source.nbytes / (time.perf_counter() - began)


def decoding(folder: str, device: str, small: bool) -> None:
    sizes, (prompt_tokens, new_tokens) = (TINY, (4, 4)) if small else (LLAMA, (64, 96))
    config = tf.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0)
    with torch.device(device):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    greedy = tf.GenerationConfig(do_sample=False, max_new_tokens=new_tokens, eos_token_id=-1)
    sampling = gr.Sampling(temperature=0, max_new_tokens=new_tokens)
    cache = gr.KVCache(max_tokens=1024 if small else 65_536)
    llm = gr.LLM(folder, device=device, max_batch_size=256, kv_cache=cache)

    def prompts(count: int) -> list[list[int]]:  # Fresh ones, or a prefix cache would help.
        return np.random.default_rng().integers(1, 1000, (count, prompt_tokens)).tolist()

    async def ours(count: int) -> None:
        results = await asyncio.gather(*(handle.generate(p, sampling) for p in prompts(count)))
        assert {len(result.token_ids) for result in results} == {new_tokens}

    def one_batch(count: int) -> None:
        ids = torch.tensor(prompts(count), device=device)
        out = model.generate(ids, greedy, attention_mask=torch.ones_like(ids)).cpu()
        assert out.shape[1] == prompt_tokens + new_tokens

    def continuous(count: int) -> None:
        if not managers:  # It changes its model's attention, so it has a copy.
            copy = tf.AutoModelForCausalLM.from_pretrained(folder).to(device)
            limits = tf.ContinuousBatchingConfig(num_blocks=1024, max_batch_tokens=4096)
            start = copy.continuous_batching_context_manager
            managers.append(stack.enter_context(start(greedy, continuous_batching_config=limits)))
        for prompt in prompts(count):
            managers[0].add_request(prompt, max_new_tokens=new_tokens)
        for _ in range(count):
            assert len(managers[0].get_result(timeout=60).generated_tokens) == new_tokens

    with ExitStack() as stack:
        (runner, handle), managers = stack.enter_context(serving(llm)), []
        for count in (1, 3) if small else (1, 32, 256):
            runs = {
                "greenroom": lambda count=count: runner.run(ours(count)),
                "generate": partial(one_batch, count),
                "continuous batching": partial(continuous, count),
            }
            rate = compare(f"Decoding {count} at once", "tokens/s", count * new_tokens, runs)
            if count == 1:
                bound = bandwidth(device) / sum(weight.nbytes for weight in model.parameters())
                print(f"That is {rate / bound:.0%} of the bound that memory sets.", flush=True)


def embedding(folder: str, device: str, small: bool) -> None:
    model = tf.BertModel(tf.BertConfig(**TINY if small else {})).half().eval()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = tf.BertTokenizer({word: at for at, word in enumerate(vocabulary)})
    for part in model, tokenizer:
        part.save_pretrained(folder)
    model.to(device)
    dice = random.Random(0)
    lengths = [
        min(int(dice.lognormvariate(3.7, 0.8)) + 1, 500) for _ in range(8 if small else 4096)
    ]
    texts = [" ".join(dice.choices(WORDS, k=length)) for length in lengths]

    @torch.inference_mode()
    def padded() -> None:
        by_length = sorted(texts, key=len)
        for at in range(0, len(texts), 128):
            batch = tokenizer(by_length[at : at + 128], padding=True, return_tensors="pt").to(
                device
            )
            (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1).cpu()

    with serving(gr.Embedder(folder, device=device, dtype="float16")) as (runner, handle):
        runs = {"greenroom": lambda: runner.run(handle.embed(texts)), "transformers": padded}
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            print(f"sentence-transformers is left out: {error}")
        else:
            encode = SentenceTransformer(folder, device=device).half().encode
            runs["sentence-transformers"] = partial(encode, texts, batch_size=128)
        compare("Embedding, in float16", "texts/s", len(texts), runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=(parts := {"decoding": decoding, "embedding": embedding}))
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](folder, options.device, small=options.device == "cpu")
    for failure in failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

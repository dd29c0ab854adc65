"""A language model on virtual time, whose logits are a function of what it reads from the cache."""

import asyncio
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
import torch

import greenroom as gr
from greenroom.backends.llm.paging import KVMemory, PagedContext
from greenroom.backends.llm.sampler import sample_step
from greenroom.backends.llm.tensors import copy_to, step_tensors
from greenroom_actors.schedulers.generation.spec import ModelSpec

STEP_MS = 10
VOCABULARY = 256
END = 0


def random_logits(seen):
    """Any wrong, missing or misplaced token in `seen` gives quite other logits."""
    logits = np.random.default_rng(zlib.crc32(repr(seen).encode())).normal(0, 2, VOCABULARY)
    logits[END] = -30
    return logits.astype(np.float32)


def says(output, after=1):
    """Logits that give these bytes and then the end id, after a prompt of this length."""

    def logits(seen):
        done = len(seen[0]) - after
        return 30 * np.eye(VOCABULARY, dtype=np.float32)[[*output, END][min(done, len(output))]]

    return logits


def visible(tokens, windows=(None,), sinks=0):
    """What the last token sees in each pool."""
    return [
        [t for at, t in enumerate(tokens) if not window or at < sinks or at >= len(tokens) - window]
        for window in windows
    ]


def plain_greedy(prompt, count, logits=random_logits, **sight):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(visible(tokens, **sight)).argmax()))
    return tokens[len(prompt) :]


def plain_beams(prompt, count, widths, logits=random_logits, **sight):
    """(tokens, sum of log-probabilities), best first, for beams that never meet an end id."""
    beams = [([], 0.0)]
    for step in range(count):
        longer = []
        for tokens, total in beams:
            row = torch.from_numpy(logits(visible([*prompt, *tokens], **sight))).log_softmax(0)
            best = row.topk(max(widths))
            longer += [([*tokens, int(t)], total + float(p)) for p, t in zip(*best)]
        beams = sorted(longer, key=lambda beam: -beam[1])[: widths[min(step, len(widths) - 1)]]
    return beams[: widths[-1]]


def greedy(count=None, **options):
    return gr.Sampling(max_new_tokens=count, temperature=0, **options)


class Bytes:
    """A tokenizer with a token for each byte."""

    special_tokens = {END: "\0"}  # noqa: RUF012

    def encode(self, text, *, special_tokens):
        return list(text.encode())

    def encode_chat(self, chat):
        return list("".join(message["content"] for message in chat.messages).encode())

    def output_parser(self, prompt, sampling, tool_choice):
        return None

    def decode(self, tokens):
        return bytes(token for token in tokens if token != END).decode(errors="replace")


class TokenStore:
    """An attention backend that keeps each token as its own key, and gives back what is seen."""

    reads_packed_mask = False

    def __init__(self, context):
        self.context = context

    def attend(self, cache, queries, keys, values, scale):
        context, store = self.context, cache.keys[0, :, 0]
        store[context.slot_mapping] = keys
        rows = zip(context.key_slots, context.host_key_counts)
        seen = [store[slots[:count]].tolist() for slots, count in rows]
        return [visible(tokens, [context.window], context.sinks)[0] for tokens in seen]


def outputs(step, logits):
    return [request.output() for request in sample_step(step, logits)]


class Script(gr.Model):
    """`steps` has, for each step, each sequence's (first prompt token, past length, new tokens)."""

    def __init__(self, logits=random_logits, layers=1):
        self.logits = logits
        self.layers = layers
        self.steps = []
        self.buffers = []
        self.faults = {}  # By step: an exception to raise, or seconds to hang for.

    async def load(self, instance):
        self.memory = KVMemory(self.limits, 1, 1, torch.int64, "cpu")
        for _, cache in self.memory.layers.values():
            cache.keys.fill_(-1)
        self.warm = False

    async def execute(self, step):
        if not self.warm:  # The warm-up takes no time, and is not one of `steps`.
            self.warm = True
            return outputs(step, torch.zeros(len(step.sample_requests), VOCABULARY))
        buffers = step.buffers
        tensors = step_tensors(buffers, copy_to("cpu"), packed_mask=False)
        paged = PagedContext(self.memory, TokenStore, tensors, None)
        firsts = [pool.layers[0] for pool in self.limits.pools]
        seen = [paged.attend(layer, None, tensors.token_ids, None, 1) for layer in firsts]
        lengths = buffers.past_lengths.tolist(), buffers.query_lengths.tolist()
        fault = self.faults.get(len(self.steps), STEP_MS / 1000)
        self.steps.append(list(zip((tokens[0] for tokens in seen[0]), *lengths)))
        self.buffers.append(buffers)
        if isinstance(fault, Exception):
            raise fault
        await asyncio.sleep(fault)
        sampled = buffers.token_sequences[buffers.logit_rows]
        rows = [self.logits([pool[sequence] for pool in seen]) for sequence in sampled]
        return outputs(step, torch.from_numpy(np.array(rows)))


@dataclass(frozen=True)
class ScriptedLLM(gr.LLM):
    script: Script = None

    def _open(self, device):
        windows = (None,) * self.script.layers
        spec = ModelSpec(
            vocab_size=VOCABULARY, max_positions=512, windows=windows, token_bytes=8, end_ids=(END,)
        )
        self.script.limits = self._limits(spec)
        return self.script, spec, self.script.limits, Bytes()


def scripted(script, *, blocks=64, cache=None, **options):
    kv_cache = gr.KVCache(max_tokens=4 * blocks, tokens_per_block=4, **(cache or {}))
    return ScriptedLLM("scripted", script, kv_cache=kv_cache, **options)


@asynccontextmanager
async def serving(script=None, config=None, **options):
    """(engine, handle, script). At the end, every block must have come back."""
    script = script or Script()
    async with gr.Engine() as engine:
        yield engine, await engine.load("m", scripted(script, **options), config), script
        await asyncio.sleep(2 * STEP_MS / 1000)
        stats = engine.stats().models["m"]
        assert (stats.pending, stats.running, stats.generation.blocks_in_use) == (0, 0, 0)


def report(engine):
    return engine.stats().models["m"].generation

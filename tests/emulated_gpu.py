"""Lets a GPU's fast paths run on CPU tensors.

The kernels are what NVRTC compiled, translated by the stand-in driver's translator. Flash attention
is done in plain steps behind PyTorch's own `varlen_attn`. A graph records operations, and replays
them on the same memory, so a value that was read from the host while capturing goes stale here too.
"""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from greenroom.backends.hf import fast_paths

STANDIN = Path(__file__).parent / "cuda" / "standin"
LAUNCHER = """
#define LAUNCHER(name) extern "C" void launch_##name(unsigned char* p, unsigned b, unsigned t) { \\
  kernel_##name.run({p, b, t, nullptr, \\
    [](void*, unsigned long long at, unsigned, bool) { return (unsigned char*)at; }, \\
    [](const char*) { __builtin_trap(); }}); }
LAUNCHER(store) LAUNCHER(attend) LAUNCHER(combine)
"""

counts = Counter()
_capturing = threading.local()


@functools.cache
def _library(cubin):
    ptx = {}
    exec((STANDIN / "ptx.py").read_text(), ptx)  # Its package would load the stand-in driver.
    held = ctypes.create_string_buffer(cubin, len(cubin))
    source = ptx["translate"](ptx["read_ptx"](ctypes.addressof(held))) + LAUNCHER
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-Og", "-fwrapv", "-fno-strict-aliasing", "-fPIC", "-shared"
        command = ["g++", *flags, f"-I{STANDIN}", "-o", f"{folder}/k.so", "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


class Kernel:
    def __init__(self, device, cubin, name, parameters):
        self.name, self.parameters = name, parameters
        self.function = getattr(_library(cubin), f"launch_{name}")

    def launch(self, stream, blocks, threads, *arguments):
        counts[self.name] += 1
        packed = struct.pack(f"@{self.parameters}", *arguments)
        (call := functools.partial(self.function, packed, blocks, threads))()
        if (graph := getattr(_capturing, "graph", None)) is not None:
            graph.calls.append(call)


class Stream:
    cuda_stream = 0

    def wait_stream(self, other):
        pass


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def again():
            fresh = func(*args, **kwargs or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh)):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        result = func(*args, **kwargs or {})
        self.calls.append(again)
        return result

    def replay(self):
        counts["replay"] += 1
        for call in self.calls:
            call()

    def capture_end(self):
        _capturing.graph = None


DEFAULT_STREAM = Stream()


def _current_stream(gpu=None):
    return getattr(_capturing, "stream", DEFAULT_STREAM)


@contextmanager
def _on_stream(stream):
    before, _capturing.stream = _current_stream(), stream
    try:
        yield
    finally:
        _capturing.stream = before


@contextmanager
def _capture(graph, pool, stream, *, capture_error_mode):
    assert capture_error_mode == "thread_local"
    counts["capture"] += 1
    before, _capturing.stream, _capturing.graph = _current_stream(), stream, graph
    try:
        with graph:
            yield
    finally:
        graph.capture_end()
        _capturing.stream = before  # As in PyTorch, only if the capture could end.


def _flash(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **options):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[1] == k.shape[1]
    assert q_starts.dtype == k_starts.dtype == torch.int32
    assert (most_q, most_k) == (q_starts.diff().max(), k_starts.diff().max())
    counts["varlen"] += 1
    out, sides = torch.empty_like(q), [options[f"window_size_{side}"] for side in ("left", "right")]
    for own, seen in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist())):
        a, b, c = q[slice(*own)].float(), k[slice(*seen)].float(), v[slice(*seen)].float()
        back = torch.arange(len(b) - len(a), len(b))[:, None] - torch.arange(len(b))
        left, right = (len(b) if side < 0 else side for side in sides)
        scores = torch.einsum("qhc,khc->hqk", a, b) * options["scale"]
        weights = scores.masked_fill((back > left) | (-back > right), -torch.inf).softmax(2)
        out[slice(*own)] = torch.einsum("hqk,khc->qhc", weights, c).to(q.dtype)
    return out, *(torch.zeros(2) for _ in range(4))


def emulate(monkeypatch):
    if os.environ.get("CI") != "true":
        pytest.importorskip("cuda.bindings.nvrtc")
    device = SimpleNamespace(
        architecture="sm_90", loading=threading.RLock(), capturing=threading.RLock()
    )
    for name, value in {
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": object,
        "Stream": Stream,
        "stream": _on_stream,
        "current_stream": _current_stream,
        "current_device": lambda: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for module in "hf.attention.cuda", "llm.graphs":
        monkeypatch.setattr(f"greenroom.backends.{module}.get_device", lambda gpu: device)
    monkeypatch.setattr("greenroom_kernels.attention.Kernel", Kernel)
    monkeypatch.setattr(fast_paths, "is_gpu", lambda device: True)
    monkeypatch.setattr(
        "greenroom.backends.hf.layers.replace.choose_backend", lambda *_, **o: "torch"
    )
    monkeypatch.setattr("greenroom.backends.llm.runner.replace_layers", _leave_layers)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash, "CPU")
    counts.clear()
    yield counts
    library._destroy()


def _leave_layers(model, *arguments, **options):
    from greenroom.backends.hf.layers.stored import read_remaining

    read_remaining(model)

"""A KV cache whose size is left open takes it from the memory that is free."""

from types import SimpleNamespace

import psutil
import pytest

import greenroom as gr
from generation.tiny import CONFIGS, build
from greenroom.backends.llm import memory
from greenroom_runtime.cgroups import memory_left

MIB = 2**20
V1 = "memory/x/memory.limit_in_bytes", "memory/x/memory.usage_in_bytes", "memory/x/memory.stat"
V2 = "memory.max", "memory.current", "memory.stat"


@pytest.mark.parametrize(
    ("membership", "names", "texts", "left"),
    [
        ("4:memory:/x", V1, ["100\n", "70\n", "active_file 1\ntotal_inactive_file 20\n"], [50]),
        ("0::/pod", V2, ["100\n", "70\n", "anon 45\ninactive_file 20\nactive_file 5\n"], [55]),
        ("0::/", V2, ["max\n", "70\n", "anon 70\n"], []),
    ],
)
def test_a_containers_limit(tmp_path, membership, names, texts, left):
    files = {f"sys/fs/cgroup/{name}": text for name, text in zip(names, texts)}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory_left(tmp_path)) == left


@pytest.mark.parametrize(("machine", "container"), [(400, [10**6]), (10**6, [900, 400])])
async def test_each_model_takes_half_of_what_is_left(tmp_path, monkeypatch, machine, container):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=machine * MIB))
    monkeypatch.setattr(memory, "memory_left", lambda: [left * MIB for left in container])
    monkeypatch.setattr(memory.KVMemory, "_host_bytes", {})
    weights = 4 * build(CONFIGS["llama"](), tmp_path).num_parameters()
    block_bytes, free = 16 * 3 * 2 * 2 * 32 * 4, 400 * MIB
    async with gr.Engine() as engine:
        for name in "first", "second":
            await engine.load(name, gr.LLM(tmp_path, max_batch_size=512))
            (pool,) = engine.stats().models[name].generation.pools
            assert pool.blocks == (free - weights) // 2 // block_bytes
            free -= (pool.blocks + 1) * block_bytes

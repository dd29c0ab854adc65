"""How much memory a KV cache gets when its size is left open."""

import psutil
import torch

from greenroom.backends.hf.checkpoint import Checkpoint, empty_model
from greenroom.backends.llm.paging import KVMemory
from greenroom_runtime.cgroups import memory_left

# The rest is for a step's activations, a draft model, a reload and whatever else the service does.
CACHE_SHARE = 0.5
LEAST_CACHE_BYTES = 64 * 2**20


def cache_budget(checkpoint: Checkpoint, device: str, ranks: int = 1) -> int:
    """A share of what will be free once the weights are loaded."""
    if device == "cpu":
        free = free_host_memory()
    else:
        first = torch.device(device).index or 0
        free = ranks * min(torch.cuda.mem_get_info(first + rank)[0] for rank in range(ranks))
    return max(int(CACHE_SHARE * (free - _weight_bytes(checkpoint))), LEAST_CACHE_BYTES)


def _weight_bytes(checkpoint: Checkpoint) -> int:
    # Quantised weights have scales too, and some stay in 8 bits.
    bits = checkpoint.bits + 2 if checkpoint.bits else 8 * checkpoint.dtype.itemsize
    return int(empty_model(checkpoint).num_parameters() * bits // 8)


def free_host_memory() -> int:
    process = psutil.Process()
    own = process.memory_info()
    data = getattr(own, "data", own.vms)
    # The system counts a cache's pages only once they are written, but they are spoken for.
    unwritten = max(data - own.rss + getattr(own, "shared", 0), 0)
    promised = min(KVMemory.host_bytes(), unwritten)
    free: list[int] = [min([psutil.virtual_memory().available, *memory_left()]) - promised]
    if psutil.LINUX:  # ulimit -v and -d.
        for kind, used in (psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - used)
    return min(free)

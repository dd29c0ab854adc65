"""The host collector's gather, against one memcpy of the same bytes."""

import ctypes
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import harness
from greenroom_actors.collector.host import HostCollector
from greenroom_actors.collector.layout import BatchLayout
from greenroom_actors.config import ModelConfig
from greenroom_actors.core.job import Job
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request

CASES = [(1024, 64), (256, 4096), (8, 600_000), (32, 600_000), (64, 600_000)]
LARGE_ROW_BYTES = 100_000


def rate(copy, nbytes):
    copy()
    times, until = [], perf_counter() + 0.1
    while (began := perf_counter()) < until:
        copy()
        times.append(perf_counter() - began)
    return {"GB/s": nbytes / median(times) / 1e9}


def measure(count, row_bytes):
    rows = [np.full((1, row_bytes // 4), index, np.float32) for index in range(count)]
    source = np.concatenate(rows)
    destination = np.ones_like(source)
    payloads = [{"x": row} for row in rows]
    requests = [Request(0, payload, InputSpec(), None, "", 0, 0) for payload in payloads]
    job = Job(requests, payloads, BatchRecord(0, "", "full", count, count, 0, 0))
    collector = HostCollector(BatchLayout(ModelConfig(max_batch_size=count)))
    assert np.array_equal(collector.collect(job).batch["x"], source)
    copies = {
        "memcpy": partial(
            ctypes.memmove, destination.ctypes.data, source.ctypes.data, source.nbytes
        ),
        "np.concatenate": partial(np.concatenate, rows),
        "greenroom": lambda: collector.release(collector.collect(job)),
    }
    runs = {name: partial(rate, copy, source.nbytes) for name, copy in copies.items()}
    samples = harness.interleave(runs, 9)
    collector.close()
    harness.report(f"{count} rows of {row_bytes:,} bytes", samples, "GB/s", ["memcpy"])
    if row_bytes >= LARGE_ROW_BYTES:
        shares = harness.ratios(samples, "greenroom", "memcpy", "GB/s")
        harness.print_median("greenroom / memcpy", shares)


if __name__ == "__main__":
    print(harness.machine())
    for case in CASES:
        measure(*case)

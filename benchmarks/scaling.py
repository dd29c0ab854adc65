"""Where one scheduler saturates, from the simulator: the real batcher, with instances in name only.

python benchmarks/scaling.py [cost] [saturation] [pooling]
"""

import sys
import time
from functools import partial

from msgspec.structs import replace

import greenroom as gr
from greenroom.tools.tune.simulator import simulate
from greenroom.tools.tune.timing import Curve, Noise, ServiceTimes
from harness import interleave, machine, print_table, report
from load import poisson

BATCH = 32
# An assumed model, 5 ms for one row and 20 ms for 32, at the far end of a 2 ms round trip.
SERVICE = ServiceTimes(
    Curve({1: 5e6, BATCH: 20e6}),
    from_idle_ns=[10**6],
    from_answer_ns=[10**6],
    way_back_ns=[10**6],
)
CAPACITY = BATCH / 0.020
REQUEST_NS = 47_000  # The engine's CPU time with Ray actors and full batches, from workers.py.


def run(instances, load, requests, delay=0.0, service=SERVICE):
    config = gr.ModelConfig(
        max_batch_size=BATCH,
        dynamic_batching=gr.DynamicBatching(max_queue_delay=delay),
        instance_group=[gr.InstanceGroup(instances)],
    )
    return simulate(config, poisson(load * instances * CAPACITY, requests), service)


def cost():
    """The simulation's own CPU time, which is mostly the scheduler's."""

    def timed(instances):
        began = time.process_time()
        run(instances, 0.8, 1, delay=0.005)
        overhead = time.process_time() - began
        result = run(instances, 0.8, requests := 50_000, delay=0.005)
        spent = time.process_time() - began - 2 * overhead
        return {"CPU us a request": 1e6 * spent / requests, "rows a batch": result.mean_rows}

    contenders = {f"{n} instances": partial(timed, n) for n in (1, 10, 100, 1000)}
    report("One queue at 80% of capacity, with a delay of 5 ms", interleave(contenders, rounds=3))


def saturation():
    """Each batch now holds the event loop for the measured cost of its requests."""
    requests, rows = 60_000, []
    costly = replace(SERVICE, noise=Noise([(1, 1, 0, REQUEST_NS)] * requests))
    for instances in 4, 8, 10, 12, 16, 32:
        sent, result = 0.8 * instances * CAPACITY, run(instances, 0.8, requests, 0.005, costly)
        share = f"{sent * REQUEST_NS / 1e9:.0%}"
        rows.append([str(instances), sent, share, result.throughput, 1e3 * result.p99])
    header = ["instances", "sent a second", "of a core", "answered a second", "p99 ms"]
    print_table("One queue at 80% of its instances' capacity, with a delay of 5 ms", header, rows)


def pooling():
    """Random routing splits Poisson arrivals into Poisson arrivals, so one queue stands for all."""
    rows = []
    for instances in 1, 2, 4, 8, 32:
        row = [str(instances)]
        for load in 0.2, 0.8, 0.9:
            result = run(instances, load, 60_000)
            row += [f"{1e3 * result.p99:.1f} ({result.mean_rows:.1f})"]
        rows.append(row)
    header = ["instances a queue", "20% load", "80%", "90%"]
    print_table("p99 in ms (and rows a batch), by share of capacity", header, rows)


if __name__ == "__main__":
    print(machine())
    for section in cost, saturation, pooling:
        if section.__name__ in (sys.argv[1:] or [section.__name__]):
            section()

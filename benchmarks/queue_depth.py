"""What a queue operation costs with 1,000 and with 100,000 requests waiting.

Four priority levels, ageing and a timeout on every request are on. The policies and the deadline
heap are the engine's own, driven without an event loop. The depth stays level: what each step
adds, it then cancels or cuts.

    python benchmarks/queue_depth.py
"""

import random
from functools import partial
from itertools import count
from time import perf_counter_ns

import greenroom as gr
from greenroom_actors.core.policy import Dispatch
from greenroom_actors.core.records import BatchRecord
from greenroom_actors.core.request import InputSpec, Request
from greenroom_actors.endpoint.deadlines import Deadlines
from greenroom_actors.schedulers.dynamic.scheduler import make_policy
from harness import Figures, interleave, machine, print_median, ratios, report

DEPTHS = (1_000, 100_000)
BATCH_SIZE = 32
LEVELS = 4
STEPS = 2_000  # Enough that the deadline heap is compacted at either depth, and pays for it.
GAP_NS = 1_000
TIMEOUT_NS = 60 * 10**9
POLICIES = {"fixed": {"max_queue_delay": 0.001}, "latency_target": {"latency_target": 60.0}}
FIGURES = ("add µs", "cancel µs", "cut a batch µs")


def measure(options: dict[str, float], depth: int) -> Figures:
    batching = gr.DynamicBatching(priority_levels=LEVELS, priority_aging=0.01, **options)
    config = gr.ModelConfig(max_batch_size=BATCH_SIZE, dynamic_batching=batching)
    policy, deadlines = make_policy(config, pads=False), Deadlines()
    spec, numbers, dice = InputSpec(), count(), random.Random(0)

    def make(how_many: int) -> list[Request]:
        made = []
        for _ in range(how_many):
            at_ns = (number := next(numbers)) * GAP_NS
            level = dice.randint(1, LEVELS)
            made.append(Request(number, None, spec, None, "", at_ns, at_ns, level=level))
        return made

    def add(requests: list[Request]) -> None:
        for request in requests:
            policy.add(request)
            deadlines.add(request, request.arrived_ns + TIMEOUT_NS)
            deadlines.soonest()

    add(waiting := make(depth))
    add_ns = cancel_ns = cut_ns = 0
    for _ in range(STEPS):
        new, leaving = make(BATCH_SIZE), []
        for request in new:  # Cancellations come from anywhere in the queue.
            at = dice.randrange(depth)
            leaving.append(waiting[at])
            waiting[at] = request
        start = perf_counter_ns()
        add(new)
        added = perf_counter_ns()
        for request in leaving:
            policy.remove(request)
            request.deadline_ns = None
            deadlines.soonest()
        cancel_ns += perf_counter_ns() - added
        add_ns += added - start
    for _ in range(STEPS):
        add(new := make(BATCH_SIZE))
        now = new[-1].arrived_ns
        start = perf_counter_ns()
        dispatch = policy.decide(now, False)
        assert isinstance(dispatch, Dispatch) and dispatch.rows == BATCH_SIZE
        policy.take(dispatch)
        for request in dispatch.requests:
            request.deadline_ns = None
        deadlines.soonest()
        size = dispatch.rows
        policy.observe(BatchRecord(0, "", "full", size, size, depth, now, split_ns=now + GAP_NS))
        cut_ns += perf_counter_ns() - start
    assert len(policy) == depth
    each = STEPS * BATCH_SIZE
    return dict(zip(FIGURES, (add_ns / each / 1e3, cancel_ns / each / 1e3, cut_ns / STEPS / 1e3)))


def main() -> None:
    samples = interleave(
        {
            f"{name}, {depth:,} waiting": partial(measure, options, depth)
            for name, options in POLICIES.items()
            for depth in DEPTHS
        }
    )
    report(f"Queue operations on {machine()}", samples)
    print()
    for name in POLICIES:
        shallow, deep = (f"{name}, {depth:,} waiting" for depth in DEPTHS)
        for figure in FIGURES:
            # Linear work would grow 100 times.
            growth = ratios(samples, deep, shallow, figure)
            print_median(f"{name}: growth of {figure}", growth)


if __name__ == "__main__":
    main()

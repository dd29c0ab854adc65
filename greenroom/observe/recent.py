"""The latest requests of each model, from which quantiles are taken."""

from collections import defaultdict

from greenroom.observe.tracefile.format import model_key
from greenroom_actors.core.request import Request
from greenroom_runtime.supervisor import Supervisor

WINDOW_NS = 60 * 10**9
MAX_REQUESTS = 1024


def recent_requests(supervisor: Supervisor) -> dict[str, list[Request]]:
    """By endpoint name: those in the trace that succeeded within the window, up to a limit."""
    since_ns = max(supervisor.clock.now() - WINDOW_NS, 0)
    by_queue: defaultdict[str, list[Request]] = defaultdict(list)
    for record in supervisor.trace.records():
        if type(record) is Request and record.ended_ns >= since_ns and record.failure is None:
            by_queue[record.queue].append(record)
    by_endpoint: defaultdict[str, list[Request]] = defaultdict(list)
    for queue, requests in by_queue.items():
        by_endpoint[model_key(queue)] += requests[-MAX_REQUESTS:]
    return by_endpoint

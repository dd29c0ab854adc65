"""Reasons and times in plain words, for `explain` and the dashboard alike."""

WAIT_WORDS: dict[str, str] = {
    "filling": "for the batch to fill",
    "instance_busy": "because every instance that could run it was busy",
    "instance_loading": "for an instance to load",
    "rate_limited": "for resources that the rate limiter had given to others",
    "slot_utilization": "for enough slots to be ready (minimum_slot_utilization)",
    "event_loop": "for the event loop to reach the scheduler",
    "handoff": "while the batch crossed to its instance",
    "delivery": "for the event loop to take its result",
    "isolation": "while a failed batch was split to find the guilty request",
    "ordering": "for earlier requests to finish (preserve_ordering)",
    "identical_request": "for the answer to an identical request",
    "slow_reader": "for its stream to be read",
    "no_free_slot": "in the backlog, because every slot was taken",
    "candidate_limit": "in the backlog, at the candidate limit (max_candidate_sequences)",
    "previous_step": "for the step before it in its sequence",
    "iterating": "through its earlier iterations",
    "tokenizing": "while its text was read and checked",
    "token_budget": "because others had used the step's tokens (max_num_tokens)",
    "kv_blocks": "for room in the KV cache",
    "preempted": "to resume, after giving up its place and its KV blocks",
    "worker_lost": "for another instance, since its worker was lost",
    "ensemble_steps": "for the steps of the ensemble",
    "sequence_moved": "for another instance, until its sequence was moved",
    "late_result": "for the model to answer, after its batch had ended",
    "cache_hit": "for the event loop to hand over the answer that the cache held",
    "higher_priority": "while only requests of a higher priority ran",
    "lower_priority": "behind a running batch with requests of a lower priority",
    "forgotten": "for reasons that the trace no longer holds",
}
DISPATCH_WORDS: dict[str, str] = {
    "full": "it was full",
    "preferred_size": "it had reached a preferred size",
    "delay_expired": "its delay expired",
    "no_delay": "an instance was free and no delay is set",
    "next_too_large": "the next request did not fit",
    "shape_change": "the next request had other shapes",
    "cost_budget": "the next request would have passed max_batch_cost",
    "padding_limit": "the next request would have passed max_padding",
    "hook": "the batching hook refused the next request",
    "latency_target": "waiting longer would not have paid (latency_target)",
    "slots_ready": "enough slots were ready",
    "unbatched": "this model runs requests singly",
    "draining": "the model was being stopped or replaced",
    "isolation": "it was part of a batch that failed",
    "warmup": "it was a warm-up",
    "next_step": "the instance was ready for its next step",
    "token_budget": "it had used the step's tokens (max_num_tokens)",
    "worker_lost": "the worker that had it was lost",
}


def waited(reason: str) -> str:
    """Follows "waited". A trace that a later greenroom saved may hold reasons that are new."""
    return WAIT_WORDS.get(reason, f"for the reason {reason!r}")


def left(reason: str) -> str:
    """Follows "left because"."""
    return DISPATCH_WORDS.get(reason, f"of the reason {reason!r}")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"

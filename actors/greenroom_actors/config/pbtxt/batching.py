"""`dynamic_batching` and its queue policies."""

from greenroom_actors.config.batching import DynamicBatching, QueuePolicy
from greenroom_actors.config.pbtxt.block import Block


def read_dynamic_batching(block: Block, max_batch_size: int) -> DynamicBatching:
    levels = block.take("priority_levels")
    ordered = block.take("preserve_ordering")
    # Without levels Triton neither checks nor uses the other priority settings.
    default_level = block.take("default_priority_level") if levels else 0
    if levels and not 1 <= default_level <= levels:
        block.refuse(
            f"priority_levels is {levels}, so default_priority_level must be from 1 to {levels}, "
            f"not {default_level}",
            "default_priority_level" if default_level else "priority_levels",
        )
    for entry in block.blocks("priority_queue_policy"):
        if not levels:
            entry.drop("priority_levels is not set")
        elif not 1 <= entry.values.key <= levels:
            entry.refuse(
                f"key must be a priority level from 1 to {levels}, not {entry.values.key}", "key"
            )
    if ordered and levels > 1:
        block.refuse(
            f"preserve_ordering cannot be combined with {levels} priority_levels, which reorder "
            "requests; leave one out",
            "preserve_ordering",
        )
    policies = {
        level: _read_policy(policy, ordered)
        for level, policy in block.entries("priority_queue_policy").items()
    }
    return block.make(
        DynamicBatching,
        preferred_batch_size=read_preferred_sizes(block, max_batch_size),
        max_queue_delay=block.seconds("max_queue_delay"),
        preserve_ordering=ordered,
        priority_levels=levels,
        default_priority_level=default_level,
        default_queue_policy=_read_policy(block.block("default_queue_policy"), ordered),
        priority_queue_policy=policies if levels else {},
    )


def read_preferred_sizes(block: Block, max_batch_size: int) -> list[int]:
    sizes = list(block.take("preferred_batch_size"))
    for size in sizes:
        if not 1 <= size <= max_batch_size:
            block.refuse(
                f"preferred_batch_size {size} must be from 1 to max_batch_size, which is "
                f"{max_batch_size}",
                "preferred_batch_size",
            )
    return sizes


def _read_policy(block: Block, ordered: bool) -> QueuePolicy:
    policy = block.make(
        QueuePolicy,
        max_queue_size=block.take("max_queue_size"),
        default_timeout=block.seconds("default_timeout"),
        timeout_action=block.choice("timeout_action"),
        allow_timeout_override=block.take("allow_timeout_override"),
    )
    if ordered and policy.timeout_action == "DELAY" and policy.default_timeout:
        block.refuse(
            "timeout_action DELAY reorders requests, so it cannot be combined with "
            "preserve_ordering; use REJECT or leave preserve_ordering out",
            "timeout_action",
        )
    return policy

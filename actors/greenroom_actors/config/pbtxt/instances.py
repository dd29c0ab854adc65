"""`instance_group` and its rate limiter."""

from greenroom_actors.config.instances import InstanceGroup, RateLimiter
from greenroom_actors.config.pbtxt.block import Block, quote


def read_instance_groups(root: Block) -> list[InstanceGroup]:
    if not (blocks := root.blocks("instance_group")):
        return [InstanceGroup(device="auto")]
    groups = []
    for block in blocks:
        block.take("name")  # Only a label.
        devices = _read_devices(block)
        if block.take("passive"):
            block.drop("passive instances get no requests")
            continue
        count = max(block.take("count"), 1)
        limiter = (
            _read_limiter(block.block("rate_limiter")) if "rate_limiter" in block.inner else None
        )
        groups += [block.make(InstanceGroup, count, device, limiter) for device in devices]
    if not groups:
        blocks[0].refuse("every group is passive, so no request could run; add one that is not")
    return groups


def _read_devices(block: Block) -> list[str]:
    kind, gpus = block.choice("kind"), block.take("gpus")
    if not gpus:
        return [{"KIND_GPU": "cuda:all", "KIND_AUTO": "auto"}.get(kind, "cpu")]
    if kind in ("KIND_CPU", "KIND_MODEL"):
        block.refuse(f"{kind} cannot have gpus; leave them out or use KIND_GPU", "gpus")
    if min(gpus) < 0:
        block.refuse(f"gpus are numbered from 0, so {min(gpus)} is not one", "gpus")
    # KIND_AUTO too: Triton does not load such a group where those GPUs are absent.
    return [f"cuda:{gpu}" for gpu in gpus]


def _read_limiter(block: Block) -> RateLimiter:
    resources: dict[tuple[str, bool], Block] = {}
    for resource in block.blocks("resources"):
        key = resource.take("name"), resource.take("global")
        if key in resources:
            resources[key].drop(f"a later resource is named {quote(key[0])}")
        resources[key] = resource
    counts: dict[bool, dict[str, int]] = {False: {}, True: {}}
    for (name, is_global), resource in resources.items():
        counts[is_global][name] = resource.take("count")
    return block.make(
        RateLimiter,
        resources=counts[False],
        global_resources=counts[True],
        priority=max(block.take("priority"), 1),
    )

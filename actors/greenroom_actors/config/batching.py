"""How stateless requests are queued and batched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from greenroom_actors.config.checks import Fields, is_seconds, is_whole

DEFAULT_PRIORITY_LEVELS = 16


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """The limits of one priority level. Zero means no timeout, or no limit but the model's."""

    max_queue_size: int = 0
    default_timeout: float = 0
    timeout_action: str = "REJECT"
    allow_timeout_override: bool = True

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.whole("max_queue_size")
        fields.seconds("default_timeout")
        fields.choice("timeout_action", ("REJECT", "DELAY"))
        fields.flag("allow_timeout_override")


class BatchHooks:
    """Subclass this to have a say in which requests share a batch.

    The hooks run on the event loop whenever a batch is considered, which may be several times
    before it leaves, so keep them quick and free of side effects.
    """

    def initialize(self) -> Any:
        """Return the state for one candidate batch."""
        return None

    def include(self, state: Any, inputs: Any) -> bool:
        """Whether a request with these inputs may join. The first is sent even if refused."""
        return True

    def finalize(self, state: Any) -> None:
        """Called once for each `initialize`."""


@dataclass(frozen=True, kw_only=True)
class DynamicBatching:
    """When a batch leaves, and who is in it. Times are seconds; see docs/reference/config.md."""

    preferred_batch_size: Sequence[int] = ()
    max_queue_delay: float = 0
    latency_target: float | Mapping[int, float] | None = None
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority_level: int = 0
    priority_aging: float | None = None
    default_queue_policy: QueuePolicy = field(default_factory=QueuePolicy)
    priority_queue_policy: Mapping[int, QueuePolicy] = field(default_factory=dict)
    max_batch_cost: float | None = None
    max_padding: float = 0.1
    group_by_length: bool | None = None
    hooks: BatchHooks | None = None
    # Set for a Triton config, under which a priority has no effect without priority_levels.
    needs_priority_levels: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        fields = Fields(self)
        fields.wholes("preferred_batch_size", 1)
        fields.seconds("max_queue_delay")
        self._check_target(fields)
        fields.flag("preserve_ordering")
        fields.positive("max_batch_cost", "number")
        fields.share("max_padding")
        if self.group_by_length is not None:
            fields.flag("group_by_length")
        fields.one("hooks", BatchHooks)
        if self.latency_target and (self.preferred_batch_size or self.max_queue_delay):
            fields.refuse(
                "latency_target chooses sizes and delays itself; leave out preferred_batch_size "
                "and max_queue_delay"
            )
        self._check_priorities(fields)

    def target_of(self, level: int) -> float | None:
        target = self.latency_target
        return target.get(level) if isinstance(target, Mapping) else target

    def with_priority_levels(self) -> "DynamicBatching":
        """These settings, with the default levels if they have none and may have some."""
        if self.priority_levels or self.needs_priority_levels or self.preserve_ordering:
            return self
        return replace(self, priority_levels=DEFAULT_PRIORITY_LEVELS)

    def _check_target(self, fields: Fields) -> None:
        if not isinstance(targets := self.latency_target, Mapping):
            fields.positive("latency_target")
            return
        fields.mapping("latency_target")
        fields.whole("priority_levels")
        fields.store("priority_levels", levels := self.priority_levels or DEFAULT_PRIORITY_LEVELS)
        if not targets:
            fields.refuse(
                "latency_target names no level. Give one, as in {1: 0.1}, or leave it out"
            )
        for level, seconds in targets.items():
            if not (is_whole(level, 1) and level <= levels and is_seconds(seconds) and seconds > 0):
                fields.refuse(
                    f"latency_target must map levels from 1 to {levels} (priority_levels) to "
                    f"seconds above 0, not {level!r} to {seconds!r}"
                )

    def _check_priorities(self, fields: Fields) -> None:
        fields.whole("priority_levels")
        fields.whole("default_priority_level")
        fields.positive("priority_aging")
        fields.mapping("priority_queue_policy")
        levels = self.priority_levels
        if self.default_priority_level > levels:
            fields.refuse(
                f"default_priority_level is {self.default_priority_level}, but priority_levels "
                f"is {levels}"
            )
        for level in self.priority_queue_policy:
            if not is_whole(level, 1) or level > levels:
                fields.refuse(
                    f"priority_queue_policy names level {level!r}, but levels run from 1 to "
                    f"priority_levels, which is {levels}"
                )
        policies = [self.default_queue_policy, *self.priority_queue_policy.values()]
        if not all(isinstance(policy, QueuePolicy) for policy in policies):
            fields.refuse("every queue policy must be a gr.QueuePolicy")
        if self.priority_aging and levels < 2:
            fields.refuse("priority_aging needs priority_levels of 2 or more")
        if self.preserve_ordering and levels > 1:
            fields.refuse("preserve_ordering cannot be combined with priority levels")
        if self.preserve_ordering and any(
            policy.timeout_action == "DELAY" and policy.default_timeout for policy in policies
        ):
            fields.refuse("preserve_ordering cannot be combined with timeout_action DELAY")

"""The priority level, queue limit and timeout that apply to a request."""

from greenroom_actors.config import DynamicBatching, ModelConfig, QueuePolicy
from greenroom_actors.config.checks import to_ns
from greenroom_actors.core.errors import InvalidRequest, QueueFull, past_limit
from greenroom_actors.core.request import InputSpec, Options

# With no scheduler named, Triton runs requests singly and ignores their timeouts.
_NO_BATCHING = DynamicBatching(
    default_queue_policy=QueuePolicy(allow_timeout_override=False), needs_priority_levels=True
)


def batching_of(config: ModelConfig) -> DynamicBatching:
    if config.dynamic_batching is False:
        return _NO_BATCHING
    return config.dynamic_batching or DynamicBatching()


class Admission:
    def __init__(self, config: DynamicBatching) -> None:
        self._config = config
        self._default_level = config.default_priority_level or config.priority_levels
        limits = config.default_queue_policy
        # Whether a request with no options can go straight to the queue.
        self.unconditional = not (
            config.priority_levels
            or config.max_batch_cost
            or limits.max_queue_size
            or limits.default_timeout
        )

    def level(self, options: Options | None) -> int:
        if options is not None and 1 <= options.priority <= self._config.priority_levels:
            return options.priority
        return self._default_level

    def is_background(self, level: int) -> bool:
        return bool(self._config.latency_target) and self._config.target_of(level) is None

    def limits(self, level: int) -> QueuePolicy:
        return self._config.priority_queue_policy.get(level, self._config.default_queue_policy)

    def most_at_once(self, level: int, max_pending_requests: int) -> int:
        """How many requests one call may have live. Background work leaves room for the rest."""
        room = max_pending_requests // (2 if self.is_background(level) else 1) or 1
        return min(room, self.limits(level).max_queue_size or room)

    def ignored(self, level: int, options: Options) -> str | None:
        if options.priority and not level:
            return "has no priority_levels, so it ignores priority"
        if options.timeout_ns and not self.limits(level).allow_timeout_override:
            return "has allow_timeout_override off, so it ignores queue_timeout"
        return None

    def check_cost(self, spec: InputSpec) -> None:
        if (budget := self._config.max_batch_cost) and spec.cost > budget:
            raise InvalidRequest(
                f"The request costs {spec.cost:g}, and max_batch_cost is {budget:g}, so it can "
                "never run. Send less, or raise the budget."
            )

    def check_room(self, level: int, waiting: int) -> None:
        if 0 < (limit := self.limits(level).max_queue_size) <= waiting:
            problem = (
                f"{waiting} requests are waiting{f' at priority {level}' if level else ''}, and "
                f"max_queue_size is {limit}. Try again later, or raise the limit."
            )
            raise past_limit("max_queue_size", QueueFull(problem))

    def timeout_ns(self, level: int, options: Options | None) -> int:
        """Zero for none. A request may shorten its level's timeout, but never lengthen it."""
        limits = self.limits(level)
        default = to_ns(limits.default_timeout)
        if options is None or not options.timeout_ns or not limits.allow_timeout_override:
            return default
        return min(options.timeout_ns, default or options.timeout_ns)

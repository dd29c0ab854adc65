"""The requests to replay, and whether their callers wait for each answer."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from greenroom_actors.core.request import InputSpec, Options


class Arrival(Struct, frozen=True, gc=False):
    at_ns: int
    spec: InputSpec = InputSpec()
    options: Options | None = None
    same_turn: bool = False  # The loop had not been free since the one before.


class Workload(Struct, frozen=True):
    """With `callers`, only that many arrive on time. Each other follows an answer."""

    arrivals: Sequence[Arrival]
    callers: int = 0
    think_ns: int = 0  # From an answer to its caller's next request.

    @property
    def rate(self) -> float:
        """Requests a second, if they all arrive on time."""
        span_ns = self.arrivals[-1].at_ns - self.arrivals[0].at_ns
        return (len(self.arrivals) - 1) * 1e9 / max(span_ns, 1)

    def scaled(self, load: float) -> "Workload":
        """With that many times the callers, or else the same bursts that much closer together."""
        if self.callers:
            return replace(self, callers=max(round(self.callers * load), 1))
        arrivals: list[Arrival] = []
        moved_ns = 0
        for arrival in self.arrivals:
            if not arrival.same_turn:
                moved_ns = round(arrival.at_ns / load) - arrival.at_ns
            arrivals.append(replace(arrival, at_ns=arrival.at_ns + moved_ns))
        return replace(self, arrivals=arrivals)

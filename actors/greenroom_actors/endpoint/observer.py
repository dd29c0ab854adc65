"""How something outside the engine follows each request, in every engine of the process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from greenroom_actors.core.job import Job
    from greenroom_actors.core.request import Options, Request
    from greenroom_actors.endpoint.actor import Endpoint


class Observer(Protocol):
    """Called on the endpoint's loop. It must not raise."""

    def admitted(self, endpoint: Endpoint, request: Request) -> None:
        """In the caller's context."""

    def refused(self, endpoint: Endpoint, options: Options | None, failure: str) -> None:
        """In the caller's context."""

    def ran(self, endpoint: Endpoint, job: Job) -> None:
        """A batch has left the model, with or without an error."""

    def ended(self, endpoint: Endpoint, requests: Sequence[Request]) -> None:
        """Some may have ended before."""


observers: list[Observer] = []

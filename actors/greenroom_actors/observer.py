"""How something outside the engine follows each request, in every engine of the process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from greenroom_actors.job import Job
    from greenroom_actors.request import Options, Request
    from greenroom_actors.shell import Shell


class Observer(Protocol):
    """Called on the shell's loop. It must not raise."""

    def admitted(self, shell: Shell, request: Request) -> None:
        """In the caller's context."""

    def refused(self, shell: Shell, options: Options | None, failure: str) -> None:
        """In the caller's context."""

    def ran(self, shell: Shell, job: Job) -> None:
        """A batch has left the model, with or without an error."""

    def ended(self, shell: Shell, requests: Sequence[Request]) -> None:
        """Some may have ended before."""


observers: list[Observer] = []

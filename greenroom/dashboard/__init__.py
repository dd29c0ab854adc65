"""The dashboard: why requests waited, for a live engine or a saved trace.

The page in `static` polls the routes of `app`. Those ask one of the `sources`, which takes a
snapshot of the engine or the file. The `reader` passes it to the `views` and to `findings`, and
returns their JSON. `server` runs the app for a command that has no service of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from greenroom_runtime.extras import require

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from greenroom.api.engine import Engine


def dashboard_app(engine: Engine) -> ASGIApp:
    """A read-only ASGI app to mount under any prefix. Needs the `dashboard` extra.

    The engine may start later. The app asks for no password: it shows names, ids and timings to
    whoever can reach it, so put it behind the service's own authentication.
    """
    require("starlette", extra="dashboard", needed_for="gr.dashboard_app")
    from greenroom.dashboard.app import make_app
    from greenroom.dashboard.sources import LiveSource

    return make_app(LiveSource(engine))

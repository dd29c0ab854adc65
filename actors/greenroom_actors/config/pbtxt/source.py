"""What a config says of the model's files: their backend, name and versions."""

from typing import Any

from greenroom_actors.config.model import PLATFORMS
from greenroom_actors.config.pbtxt.block import Block, quote
from greenroom_actors.config.versions import VersionPolicy


def read_source(root: Block) -> dict[str, Any]:
    return {
        "backend": _read_backend(root),
        "default_model_filename": root.take("default_model_filename"),
        "version_policy": read_version_policy(root),
    }


def read_version_policy(root: Block) -> VersionPolicy:
    policy = root.block("version_policy")
    if policy.blocks("all"):
        return VersionPolicy(latest=None)
    for latest in policy.blocks("latest"):
        return VersionPolicy(latest=latest.required("num_versions"))
    for specific in policy.blocks("specific"):
        return specific.make(VersionPolicy, specific=specific.required("versions"))
    return VersionPolicy()


def _read_backend(root: Block) -> str:
    backend, platform = root.take("backend"), root.values.platform
    implied = next((name for name, own in PLATFORMS.items() if own == platform), None)
    if backend and implied not in (None, backend):
        root.refuse(
            f"platform {quote(platform)} belongs to the backend {quote(implied)}, not to "
            f"{quote(backend)}; leave one out",
            "platform",
        )
    if implied or not backend:
        root.take("platform")
    return str(backend or implied or platform)

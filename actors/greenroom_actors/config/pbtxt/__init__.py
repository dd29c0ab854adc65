"""Reads Triton's `config.pbtxt`, giving it the meaning that it has to Triton."""

from greenroom_actors.config.pbtxt.model import read_config, read_config_and_ignored

__all__ = ["read_config", "read_config_and_ignored"]

"""Reads Triton's `config.pbtxt`, giving it the meaning that it has to Triton.

`files` reads the text, and `parser` checks it against Triton's own `schema`. The result is a tree
of `Block`s, each of which knows its line. `model` turns that tree into a ModelConfig, with the help
of `tensors`, `schedulers` and `warmup`. A field that none of them takes is reported as ignored.
A repository goes through `partial`, so that a model's backend can add to the tree first.
"""

from greenroom_actors.config.pbtxt.model import read_config, read_config_and_ignored
from greenroom_actors.config.pbtxt.partial import PartialConfig

__all__ = ["PartialConfig", "read_config", "read_config_and_ignored"]

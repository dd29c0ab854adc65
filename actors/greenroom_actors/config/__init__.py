"""What users say about a model. The names follow Triton's model configuration.

`ModelConfig` holds the rest. Every class is frozen, and checks itself when it is made, with the
helpers in `checks`. `pbtxt` reads a config from Triton's file, and `export` gives it back as
Triton's JSON.
"""

from greenroom_actors.config.batching import BatchHooks, DynamicBatching, QueuePolicy
from greenroom_actors.config.ensembles import EnsembleStep
from greenroom_actors.config.instances import InstanceGroup, RateLimiter
from greenroom_actors.config.model import ModelConfig, ResponseCache, VersionPolicy, Warmup
from greenroom_actors.config.sequences import (
    Control,
    Direct,
    InitialState,
    Oldest,
    SequenceBatching,
    State,
)
from greenroom_actors.config.tensors import BatchInput, BatchOutput, Input, Output

__all__ = [
    "BatchHooks",
    "BatchInput",
    "BatchOutput",
    "Control",
    "Direct",
    "DynamicBatching",
    "EnsembleStep",
    "InitialState",
    "Input",
    "InstanceGroup",
    "ModelConfig",
    "Oldest",
    "Output",
    "QueuePolicy",
    "RateLimiter",
    "ResponseCache",
    "SequenceBatching",
    "State",
    "VersionPolicy",
    "Warmup",
]

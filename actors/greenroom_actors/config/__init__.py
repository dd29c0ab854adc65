"""What users say about a model. Every class checks itself when it is made."""

from greenroom_actors.config.batching import BatchHooks, DynamicBatching, QueuePolicy
from greenroom_actors.config.ensembles import EnsembleStep
from greenroom_actors.config.instances import InstanceGroup, RateLimiter
from greenroom_actors.config.model import ModelConfig, ResponseCache, Warmup
from greenroom_actors.config.sequences import (
    Control,
    Direct,
    InitialState,
    Oldest,
    SequenceBatching,
    State,
)
from greenroom_actors.config.tensors import BatchInput, BatchOutput, Input, Output
from greenroom_actors.config.versions import VersionPolicy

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

"""The schedulers of an inference server, as a library inside your asyncio service.

The names in `__all__` are the public API. Every other module and package is private.
"""

from greenroom._batched import batched
from greenroom._engine import Engine
from greenroom._handle import ModelHandle
from greenroom._llm import LLM
from greenroom._llm_drafts import Draft, DraftModel, Lookahead
from greenroom._llm_heads import Eagle, Medusa, ReDrafter
from greenroom.backends.onnx import OnnxModel
from greenroom.backends.pytorch import TorchModel
from greenroom.cluster.placements import RayActor, WorkerProcess
from greenroom.dashboard import dashboard_app
from greenroom.serving.entry import grpc_server, inference_app
from greenroom.serving.limits import ServerLimits
from greenroom.telemetry.prometheus import prometheus_collector
from greenroom.telemetry.spans import record_spans
from greenroom_actors.batch import Batch
from greenroom_actors.config import (
    BatchHooks,
    BatchInput,
    BatchOutput,
    Control,
    Direct,
    DynamicBatching,
    EnsembleStep,
    InitialState,
    Input,
    InstanceGroup,
    ModelConfig,
    Oldest,
    Output,
    QueuePolicy,
    RateLimiter,
    ResponseCache,
    SequenceBatching,
    State,
    VersionPolicy,
    Warmup,
)
from greenroom_actors.errors import (
    ConfigError,
    Error,
    InvalidRequest,
    ModelError,
    QueueFull,
    QueueTimeout,
    Unavailable,
)
from greenroom_actors.generation.handover.format import Handover
from greenroom_actors.generation.limits import KVCache
from greenroom_actors.generation.sampling import Sampling
from greenroom_actors.model import InstanceInfo, Model
from greenroom_actors.response import Response
from greenroom_runtime.tensors import Buffers

__all__ = [
    "LLM",
    "Batch",
    "BatchHooks",
    "BatchInput",
    "BatchOutput",
    "Buffers",
    "ConfigError",
    "Control",
    "Direct",
    "Draft",
    "DraftModel",
    "DynamicBatching",
    "Eagle",
    "Engine",
    "EnsembleStep",
    "Error",
    "Handover",
    "InitialState",
    "Input",
    "InstanceGroup",
    "InstanceInfo",
    "InvalidRequest",
    "KVCache",
    "Lookahead",
    "Medusa",
    "Model",
    "ModelConfig",
    "ModelError",
    "ModelHandle",
    "Oldest",
    "OnnxModel",
    "Output",
    "QueueFull",
    "QueuePolicy",
    "QueueTimeout",
    "RateLimiter",
    "RayActor",
    "ReDrafter",
    "Response",
    "ResponseCache",
    "Sampling",
    "SequenceBatching",
    "ServerLimits",
    "State",
    "TorchModel",
    "Unavailable",
    "VersionPolicy",
    "Warmup",
    "WorkerProcess",
    "batched",
    "dashboard_app",
    "grpc_server",
    "inference_app",
    "prometheus_collector",
    "record_spans",
]

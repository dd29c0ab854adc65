"""The schedulers of an inference server, as a library inside your asyncio service.

The names in `__all__` are the public API. Every other module and package is private.

`api` has the engine and its handles, over the schedulers of `greenroom_actors`. Models run in
`backends`, here or in `workers`, and `triton` loads those written for Triton. `server` puts an
engine behind HTTP and gRPC. `observe` reads what the schedulers record, and the `dashboard` shows
it. `cli` is the `greenroom` command, with the programs of `tools` behind it.
"""

from greenroom.api.batched import Batched, FunctionHandle, SyncFunction, SyncFunctionHandle, batched
from greenroom.api.encoders.handles import (
    ClassifierHandle,
    EmbedderHandle,
    RerankerHandle,
    SyncClassifierHandle,
    SyncEmbedderHandle,
    SyncRerankerHandle,
)
from greenroom.api.encoders.models import Classifier, Embedder, Reranker
from greenroom.api.engine import Engine, SyncEngine, prometheus_collector
from greenroom.api.llm.handle import LLMHandle, SyncLLMHandle
from greenroom.api.llm.model import LLM
from greenroom.api.sequence import SequenceHandle, SyncSequenceHandle
from greenroom.api.tensor import ModelHandle, SyncModelHandle
from greenroom.backends.llm.speculation.options import (
    Draft,
    DraftModel,
    Eagle,
    Lookahead,
    Medusa,
    ReDrafter,
)
from greenroom.backends.onnx.model import OnnxModel
from greenroom.backends.pytorch.model import TorchModel
from greenroom.dashboard import dashboard_app
from greenroom.observe.spans import record_spans
from greenroom.server import grpc_server, inference_app
from greenroom.server.limits import ServerLimits
from greenroom.workers.placements import RayActor, WorkerProcess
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
from greenroom_actors.core.batch import Batch
from greenroom_actors.core.errors import (
    ConfigError,
    Error,
    InvalidRequest,
    ModelError,
    QueueFull,
    QueueTimeout,
    Unavailable,
)
from greenroom_actors.core.model import InstanceInfo, Model
from greenroom_actors.core.response import Response
from greenroom_actors.schedulers.generation.handover.format import Handover
from greenroom_actors.schedulers.generation.limits import KVCache
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_runtime.tensors.host import Buffers

__all__ = [
    "LLM",
    "Batch",
    "BatchHooks",
    "BatchInput",
    "BatchOutput",
    "Batched",
    "Buffers",
    "Classifier",
    "ClassifierHandle",
    "ConfigError",
    "Control",
    "Direct",
    "Draft",
    "DraftModel",
    "DynamicBatching",
    "Eagle",
    "Embedder",
    "EmbedderHandle",
    "Engine",
    "EnsembleStep",
    "Error",
    "FunctionHandle",
    "Handover",
    "InitialState",
    "Input",
    "InstanceGroup",
    "InstanceInfo",
    "InvalidRequest",
    "KVCache",
    "LLMHandle",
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
    "Reranker",
    "RerankerHandle",
    "Response",
    "ResponseCache",
    "Sampling",
    "SequenceBatching",
    "SequenceHandle",
    "ServerLimits",
    "State",
    "SyncClassifierHandle",
    "SyncEmbedderHandle",
    "SyncEngine",
    "SyncFunction",
    "SyncFunctionHandle",
    "SyncLLMHandle",
    "SyncModelHandle",
    "SyncRerankerHandle",
    "SyncSequenceHandle",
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

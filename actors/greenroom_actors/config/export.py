"""A ModelConfig in the JSON form that Triton gives to clients and to Python models."""

from pathlib import Path
from typing import Any

from greenroom_actors.config.batching import DynamicBatching, QueuePolicy
from greenroom_actors.config.instances import InstanceGroup
from greenroom_actors.config.model import PLATFORMS, ModelConfig, VersionPolicy, Warmup
from greenroom_actors.config.sequences import Control, Direct, Oldest, SequenceBatching, State
from greenroom_actors.config.tensors import Input, Output
from greenroom_runtime.tensors.dtypes import describe
from greenroom_runtime.tensors.host import as_tensor, on_host

Json = dict[str, Any]


def triton_config(config: ModelConfig, name: str) -> Json:
    """Only the scheduler in use is present, since clients go by which one is."""
    steps = config.ensemble_scheduling
    groups = () if steps else config.instance_group or [InstanceGroup()]
    made: Json = {
        "name": name,
        "platform": "ensemble" if steps else PLATFORMS.get(config.backend, ""),
        "backend": config.backend,
        "runtime": "",
        "version_policy": _version_policy(config.version_policy),
        "max_batch_size": config.max_batch_size,
        "input": [
            _tensor(spec)
            | {"format": f"FORMAT_{spec.format}", "allow_ragged_batch": spec.allow_ragged_batch}
            | {"optional": spec.optional}
            for spec in config.inputs
        ],
        "output": [
            _tensor(spec) | {"label_filename": spec.label_filename} for spec in config.outputs
        ],
        "batch_input": [
            {
                "kind": spec.kind,
                "target_name": [spec.target_name],
                "data_type": triton_type(spec.data_type),
                "source_input": [spec.source_input],
            }
            for spec in config.batch_input
        ],
        "batch_output": [
            {
                "kind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
                "target_name": [spec.target_name],
                "source_input": [spec.source_input],
            }
            for spec in config.batch_output
        ],
        "instance_group": [_group(f"{name}_{at}", group) for at, group in enumerate(groups)],
        "default_model_filename": config.default_model_filename,
        "cc_model_filenames": {},
        "metric_tags": {},
        "optimization": {
            "priority": "PRIORITY_DEFAULT",
            "input_pinned_memory": {"enable": True},
            "output_pinned_memory": {"enable": True},
            "gather_kernel_buffer_threshold": 0,
            "eager_batching": False,
        },
        "model_warmup": [_warmup(warmup, config) for warmup in config.model_warmup],
        "parameters": {key: {"string_value": str(text)} for key, text in config.parameters.items()},
        "model_transaction_policy": {"decoupled": config.decoupled},
    }
    if config.response_cache:
        made["response_cache"] = {"enable": True}
    if steps:
        made["ensemble_scheduling"] = {
            "step": [
                {
                    "model_name": step.model_name,
                    "model_version": step.model_version,
                    "input_map": dict(step.input_map),
                    "output_map": dict(step.output_map),
                }
                for step in steps
            ]
        }
    elif config.sequence_batching:
        made["sequence_batching"] = _sequences(config.sequence_batching)
    elif config.dynamic_batching or (config.dynamic_batching is None and config.max_batch_size):
        made["dynamic_batching"] = _dynamic(config.dynamic_batching or DynamicBatching())
    return made


def triton_type(data_type: str) -> str:
    return "TYPE_STRING" if data_type == "BYTES" else f"TYPE_{data_type}"


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _version_policy(policy: VersionPolicy) -> Json:
    if policy.specific:
        return {"specific": {"versions": list(policy.specific)}}
    return {"all": {}} if policy.latest is None else {"latest": {"num_versions": policy.latest}}


def _tensor(spec: Input | Output) -> Json:
    made: Json = {
        "name": spec.name,
        "data_type": triton_type(spec.data_type),
        "dims": list(spec.dims),
        "is_shape_tensor": spec.is_shape_tensor,
    }
    if spec.reshape is not None:
        made["reshape"] = {"shape": list(spec.reshape)}
    return made


def _warmup(warmup: Warmup, config: ModelConfig) -> Json:
    """The config does not keep where the data came from, so any but zeros shows as random."""
    rowless = {spec.name for spec in config.inputs if spec.is_shape_tensor}
    inputs: dict[str, Json] = {}
    rows = 1
    for name, value in warmup.inputs.items():
        dims = list((array := on_host(as_tensor(value))).shape)
        if config.max_batch_size and name not in rowless:
            rows, *dims = dims
        inputs[name] = {"data_type": triton_type(describe(array.dtype)), "dims": dims}
        inputs[name]["random_data" if array.any() else "zero_data"] = True
    return {"name": "", "batch_size": rows, "count": warmup.count, "inputs": inputs}


def _group(name: str, group: InstanceGroup) -> Json:
    kind, _, gpu = group.device.partition(":")
    made: Json = {
        "name": name,
        "kind": {"cuda": "KIND_GPU", "auto": "KIND_AUTO"}.get(kind, "KIND_CPU"),
        "count": group.count,
        "gpus": [int(gpu)] if gpu.isdecimal() else [],
        "secondary_devices": [],
        "profile": [],
        "passive": False,
        "host_policy": "",
    }
    if limiter := group.rate_limiter:
        resources = [
            {"name": resource, "global": counts is limiter.global_resources, "count": count}
            for counts in (limiter.resources, limiter.global_resources)
            for resource, count in counts.items()
        ]
        made["rate_limiter"] = {"resources": resources, "priority": limiter.priority}
    return made


def _delays(batching: DynamicBatching | Oldest) -> Json:
    return {
        "preferred_batch_size": list(batching.preferred_batch_size),
        "max_queue_delay_microseconds": _microseconds(batching.max_queue_delay),
        "preserve_ordering": batching.preserve_ordering,
    }


def _dynamic(batching: DynamicBatching) -> Json:
    return _delays(batching) | {
        "priority_levels": batching.priority_levels,
        "default_priority_level": batching.default_priority_level or batching.priority_levels,
        "default_queue_policy": _queue_policy(batching.default_queue_policy),
        "priority_queue_policy": {
            str(level): _queue_policy(policy)
            for level, policy in batching.priority_queue_policy.items()
        },
    }


def _queue_policy(policy: QueuePolicy) -> Json:
    return {
        "timeout_action": policy.timeout_action,
        "default_timeout_microseconds": _microseconds(policy.default_timeout),
        "allow_timeout_override": policy.allow_timeout_override,
        "max_queue_size": policy.max_queue_size,
    }


def _sequences(sequences: SequenceBatching) -> Json:
    return _strategy(sequences.direct or sequences.oldest or Oldest()) | {
        "max_sequence_idle_microseconds": _microseconds(sequences.max_sequence_idle or 1),
        "control_input": [
            {"name": control.name, "control": [_control(control)]}
            for control in sequences.control_input
        ],
        "state": [_state(state) for state in sequences.state],
        "iterative_sequence": sequences.iterative_sequence,
    }


def _state(state: State) -> Json:
    data_type, initial = triton_type(state.data_type), []
    if (first := state.initial_state) is not None:
        file = first.data_file
        source = {"zero_data": True} if file is None else {"data_file": Path(file).name}
        initial.append({"name": "initial", "data_type": data_type, "dims": [*first.dims], **source})
    return {
        "input_name": state.input_name,
        "output_name": state.output_name,
        "data_type": data_type,
        "dims": list(state.dims),
        "initial_state": initial,
    }


def _strategy(strategy: Direct | Oldest) -> Json:
    if isinstance(strategy, Oldest):
        candidates = {"max_candidate_sequences": strategy.max_candidate_sequences}
        return {"oldest": _delays(strategy) | candidates}
    return {
        "direct": {
            "max_queue_delay_microseconds": _microseconds(strategy.max_queue_delay),
            "minimum_slot_utilization": strategy.minimum_slot_utilization,
        }
    }


def _control(control: Control) -> Json:
    kind = {"kind": f"CONTROL_SEQUENCE_{control.kind}"}
    if control.kind == "CORRID":
        return kind | {"data_type": triton_type(control.data_type)}
    plain = {"BOOL": bool, "FP32": float}.get(control.data_type, int)
    values = [plain(value) for value in control.false_true]
    return kind | {f"{control.data_type.lower()}_false_true": values}

"""`greenroom check FILE`: what a Triton config means, in plain words."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from greenroom.triton.repository.folders import FILE_NAMES
from greenroom_actors.config import (
    Direct,
    DynamicBatching,
    Input,
    InstanceGroup,
    ModelConfig,
    Oldest,
    Output,
    QueuePolicy,
    SequenceBatching,
)
from greenroom_actors.config.ensembles import in_running_order
from greenroom_actors.config.pbtxt import read_config_and_ignored
from greenroom_actors.core.errors import ConfigError

_BATCH_INPUTS = {
    "BATCH_ELEMENT_COUNT": "each request's element count",
    "BATCH_ACCUMULATED_ELEMENT_COUNT": "running element counts",
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": "running element counts from zero",
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": "as long as the largest element count",
    "BATCH_ITEM_SHAPE": "each row's shape",
    "BATCH_ITEM_SHAPE_FLATTEN": "each row's shape, flattened,",
}
_DEVICES = {
    "cpu": "the CPU",
    "cuda:all": "every GPU",
    "auto": "every GPU, or on the CPU where there is none",
}


def check(path: str) -> int:
    """Print what the config at `path` means and return 0, or print its mistake and return 1."""
    try:
        config, ignored = read_config_and_ignored(path)
    except (ConfigError, ImportError) as error:
        print_safely(str(error), sys.stderr)
        return 1
    sections: dict[str, Iterable[str]] = {
        "Files": _files(config),
        "Inputs": _inputs(config),
        "Outputs": _outputs(config),
        "Scheduler": _scheduler(config),
        "Steps, each once its inputs are ready": _steps(config),
        "A batch leaves, once an instance is free": _departure(config),
        "Queue": _queue(config),
        "Instances": map(_instances, config.instance_group),
        "Warm-up": (
            f"{', '.join(f'{name} {list(array.shape)}' for name, array in sample.inputs.items())}"
            f", run {_count(sample.count, 'time')}"
            for sample in config.model_warmup
        ),
        "Parameters": (f"{key} = {value}" for key, value in config.parameters.items()),
        "No effect in greenroom": ignored,
    }
    print_safely(
        f"{path} is a valid config{f' for {config.name}' if config.name else ''}.", sys.stdout
    )
    for title, section in sections.items():
        if lines := list(section):
            for line in "", f"{title}:", *(f"  {line}" for line in lines):
                print_safely(line, sys.stdout)
    return 0


def print_safely(line: str, stream: TextIO) -> None:
    """So that nothing in a file can steer the terminal or forge a line."""
    safe = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _files(config: ModelConfig) -> Iterator[str]:
    policy, backend = config.version_policy, config.backend
    if backend and backend not in FILE_NAMES:
        yield f"the backend is {backend}, and a repository can run only {', '.join(FILE_NAMES)}"
    elif name := config.default_model_filename or FILE_NAMES.get(backend):
        yield f"{name} in each version's folder{f', run by {backend}' if backend else ''}"
    if policy.specific:
        yield f"the versions served: {', '.join(map(str, sorted(set(policy.specific))))}"
    elif policy.latest != 1:
        yield f"the versions served: {f'the latest {policy.latest}' if policy.latest else 'all'}"


def _steps(config: ModelConfig) -> Iterator[str]:
    inputs = [spec.name for spec in config.inputs]
    for step in in_running_order(config.ensemble_scheduling, inputs, ()):
        version = "" if step.model_version == -1 else f" version {step.model_version}"
        reads = ", ".join(f"{name}={tensor}" for name, tensor in step.input_map.items())
        writes = ", ".join(f"{tensor}={name}" for name, tensor in step.output_map.items())
        yield f"{step.model_name}{version} takes {reads}, and gives {writes}"


def _inputs(config: ModelConfig) -> Iterator[str]:
    if not config.inputs:
        yield "none listed, so any are accepted"
    for spec in config.inputs:
        yield (
            _tensor(config, spec)
            + (", optional" if spec.optional else "")
            + (", ragged (flattened and joined)" if spec.allow_ragged_batch else "")
        )
    for made in config.batch_input:
        yield (
            f"{made.target_name}: {made.data_type}, made for each batch: "
            f"{_BATCH_INPUTS[made.kind]} of {made.source_input}"
        )


def _outputs(config: ModelConfig) -> Iterator[str]:
    if not config.outputs:
        yield "none listed, so all are returned"
    sources = {made.target_name: made.source_input for made in config.batch_output}
    for spec in config.outputs:
        source = sources.get(spec.name)
        yield _tensor(config, spec) + (f", cut to each request's {source}" if source else "")


def _tensor(config: ModelConfig, spec: Input | Output) -> str:
    batched = config.max_batch_size > 0 and not spec.is_shape_tensor
    text = f"{spec.name}: {spec.data_type} {_shape(spec.dims, batched)}"
    if spec.reshape is not None:
        text += f", {_shape(spec.reshape, batched)} to the model"
    return text + (", a shape tensor" if spec.is_shape_tensor else "")


def _shape(dims: Sequence[int], batched: bool = False) -> str:
    sizes = ["any" if size == -1 else str(size) for size in dims]
    return f"[{', '.join(['rows', *sizes] if batched else sizes)}]"


def _scheduler(config: ModelConfig) -> Iterator[str]:
    size = config.max_batch_size
    if config.ensemble_scheduling:
        yield "an ensemble: each step is queued and batched by its own model"
    elif config.sequence_batching:
        yield from _sequences(config.sequence_batching, max(size, 1))
    elif config.dynamic_batching and size:
        yield f"dynamic batching, up to {_count(size, 'row')} in a batch"
    elif size:
        yield f"no batching: requests of up to {_count(size, 'row')} run singly, in arrival order"
        yield "add dynamic_batching { } to batch them"
    else:
        yield "no batching: max_batch_size is 0, so requests run singly, with no batch dimension"
    batching = _batching(config)
    if batching and batching.preserve_ordering:
        yield "responses are released in the order that their batches left"
    if config.decoupled:
        yield "decoupled: a request may get any number of responses"
    if config.response_cache:
        mebibytes = config.response_cache.max_bytes / 2**20
        yield f"repeated requests are answered from a cache of {mebibytes:g} MiB"


def _sequences(sequences: SequenceBatching, rows: int) -> Iterator[str]:
    if sequences.oldest:
        slots = _count(sequences.oldest.max_candidate_sequences, "sequence")
        yield f"sequence batching (Oldest): an instance holds {slots}, up to {rows} in a batch"
    else:
        slots = _count(rows, "sequence")
        yield f"sequence batching (Direct): an instance holds {slots}, each in a row of its own"
    if sequences.max_sequence_idle is None:
        yield "a sequence expires after 1 s idle, unless model.sequence() holds it"
    else:
        yield f"a sequence expires after {_duration(sequences.max_sequence_idle)} idle"
    if sequences.iterative_sequence:
        yield "iterative: each request is a sequence, and runs until the model ends it"
    for control in sequences.control_input:
        false, true = control.false_true
        values = "" if control.kind == "CORRID" else f", {true} if so and {false} if not"
        yield f"control {control.name}: {control.kind} as {control.data_type}{values}"
    for state in sequences.state:
        start = "no initial state"
        if state.initial_state:
            start = f"starts from {state.initial_state.data_file or 'zeros'}"
        yield (
            f"state {state.input_name}: {state.data_type} {_shape(state.dims)}, the last step's "
            f"{state.output_name}; {start}"
        )


def _batching(config: ModelConfig) -> DynamicBatching | Oldest | None:
    sequences = config.sequence_batching
    return sequences.oldest if sequences else config.dynamic_batching or None


def _departure(config: ModelConfig) -> Iterator[str]:
    if config.sequence_batching and config.sequence_batching.direct:
        yield from _direct_departure(config.sequence_batching.direct)
    if not (batching := _batching(config)) or not config.max_batch_size:
        return
    sizes = sorted(set(batching.preferred_batch_size))
    preferred = " or ".join(map(str, sizes))
    if not batching.max_queue_delay:
        yield "at once, with whatever is waiting" + (
            f", cut to {preferred} rows where there are enough" if sizes else ""
        )
        return
    if len(sizes) > 1:
        yield f"when it has exactly {preferred} rows (the largest that it can)"
    yield f"when {_count(max(sizes, default=config.max_batch_size), 'row')} could go"
    yield "when the next request cannot join it (too many rows, or other shapes)"
    yield f"when its oldest request has waited {_duration(batching.max_queue_delay)}"


def _direct_departure(direct: Direct) -> Iterator[str]:
    if direct.max_queue_delay and direct.minimum_slot_utilization:
        yield f"when {direct.minimum_slot_utilization * 100:g}% of its slots have a step ready"
        yield f"when its oldest step has waited {_duration(direct.max_queue_delay)}"
        return
    yield "at once, with the steps that are ready"
    if direct.max_queue_delay or direct.minimum_slot_utilization:
        yield "(to wait, it needs both max_queue_delay_microseconds and minimum_slot_utilization)"


def _queue(config: ModelConfig) -> Iterator[str]:
    if batching := config.dynamic_batching:
        policy = _policy(batching.default_queue_policy)
        if levels := batching.priority_levels:
            yield (
                f"{_count(levels, 'priority level')}; 1 goes first, and the default is "
                f"{batching.default_priority_level}"
            )
            for level, own in sorted(batching.priority_queue_policy.items()):
                yield f"level {level}: {_policy(own)}"
            if len(batching.priority_queue_policy) < levels:
                yield f"each {'other ' if batching.priority_queue_policy else ''}level: {policy}"
        else:
            yield policy
    if config.sequence_batching:
        yield f"at most {config.sequence_batching.max_backlog:,} sequences wait for a slot"
    yield (
        f"greenroom's own limit: {config.max_pending_requests:,} requests and "
        f"{config.max_pending_bytes / 2**30:g} GiB of inputs pending"
    )


def _policy(policy: QueuePolicy) -> str:
    size, timeout = policy.max_queue_size, policy.default_timeout
    outcome = "rejected" if policy.timeout_action == "REJECT" else "moved behind the others"
    parts = [
        f"holds {_count(size, 'request')}" if size else "no size limit",
        f"a request is {outcome} after {_duration(timeout)}" if timeout else "no timeout",
    ]
    if not policy.allow_timeout_override:
        parts.append("a request's own timeout is not used")
    elif timeout:
        parts.append("a request may set a shorter timeout")
    else:
        parts.append(f"a request may set a timeout, and is then {outcome}")
    return "; ".join(parts)


def _instances(group: InstanceGroup) -> str:
    text = f"{group.count} on {_DEVICES.get(group.device, group.device.replace('cuda:', 'GPU '))}"
    if limiter := group.rate_limiter:
        needs = [f"{count} of {name}" for name, count in limiter.resources.items()]
        needs += [f"{count} of {name} (global)" for name, count in limiter.global_resources.items()]
        text += f"; a batch holds {', '.join(needs) or 'nothing'}, at priority {limiter.priority}"
    return text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    return f"{seconds:.10g} s" if seconds >= 1 else f"{seconds * 1e3:g} ms"

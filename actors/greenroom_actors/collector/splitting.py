"""From what a model returned to one response for each request, wherever the tensors lie."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, Protocol

from msgspec import Struct

from greenroom_actors.collector.layout import BatchLayout, OutputKey, OutputSlice, Shape
from greenroom_actors.core.errors import Error, WrongReturn, blame
from greenroom_actors.core.job import NOTHING, Job
from greenroom_actors.core.request import Request, SequenceStep
from greenroom_actors.core.response import Response, respond
from greenroom_runtime.tensors.host import Home, Tensor, as_tensor


class OutputPart(Struct, frozen=True):
    """One tensor to make for a response. A `kept` one is state, and stays with the instance."""

    cut: OutputSlice
    home: Home | None
    kept: bool


class OutputCopier(Protocol):
    def __call__(self, output: Tensor, view: Shape, pieces: list[OutputPart], /) -> list[Any]:
        """Copy each piece out of `output`, seen in the shape `view`. An Error fails one piece."""


def split_returned(
    layout: BatchLayout, job: Job, returned: Any, partial: bool, cutter: OutputCopier
) -> tuple[list[Any], bool]:
    """The body of `Collector.split`."""
    if isinstance(returned, Mapping):
        results = _split_batch(layout, job, returned, partial, cutter)
    elif isinstance(returned, list) and len(returned) == len(job.requests):
        # A sequence model has no way to answer a filler, and may answer only some steps.
        lenient = partial or job.steps is not None
        results = [
            _own_result(layout, request, step, entry, partial, lenient, cutter)
            for request, step, entry in zip(job.requests, job.steps or repeat(None), returned)
        ]
    else:
        what = f"list of {len(returned)}" if isinstance(returned, list) else type(returned).__name__
        raise WrongReturn(
            f"returned a {what}. Return a mapping of name to array, or a list with one mapping "
            f"for each of the batch's {len(job.requests)} requests."
        )
    return results, all(type(result) is Response for result in results)


def as_output(name: object, value: object) -> Tensor:
    if not isinstance(name, str):
        raise WrongReturn(f"returned an output named {name!r}, which is not a string.")
    try:
        return as_tensor(value)
    except (TypeError, ValueError, BufferError) as error:
        raise WrongReturn(f"returned output {name!r}, which cannot be used: {error}.") from None


def _split_batch(
    layout: BatchLayout, job: Job, returned: Mapping[str, Any], partial: bool, cutter: OutputCopier
) -> list[Any]:
    results: list[Any] = []
    takers: dict[OutputKey, list[int]] = {}
    wanted: dict[tuple[str, ...] | None, list[OutputKey]] = {}
    for position, request in enumerate(job.requests):
        if (requested := request.spec.outputs) not in wanted:
            try:
                wanted[requested] = layout.wanted(returned, requested, partial)
            except WrongReturn as error:
                if requested is None:
                    raise
                results.append(WrongReturn(f"The model {error}"))  # Only this request wanted it.
                continue
        results.append(respond(request))
        if job.steps is None or job.steps[position] is not None:
            for taken in wanted[requested]:
                takers.setdefault(taken, []).append(position)
    for (name, key), positions in takers.items():
        output = as_output(name, returned[name])
        view, cuts = layout.cuts(job, name, output.dtype, output.shape)
        pieces = [OutputPart(cuts[p], job.requests[p].spec.home, key != name) for p in positions]
        for position, tensor in zip(positions, cutter(output, view, pieces)):
            if isinstance(tensor, Error):
                results[position] = tensor
            elif type(results[position]) is Response:
                results[position][key] = tensor
    return results


def _own_result(
    layout: BatchLayout,
    request: Request,
    step: SequenceStep | None,
    entry: Any,
    partial: bool,
    lenient: bool,
    cutter: OutputCopier,
) -> Any:
    """A result that the model made for one request. It is checked and copied, but not cut."""
    keeps_state = step is not None and not step.rowless
    if isinstance(entry, BaseException):
        return blame("The model, for one request,", entry)
    if entry is None and lenient:
        return NOTHING if partial else respond(request)
    try:
        if not isinstance(entry, Mapping):
            raise WrongReturn(f"returned a {type(entry).__name__} for a request, not a mapping.")
        response = respond(request)
        for name, key in layout.wanted(entry, request.spec.outputs, lenient):
            output = as_output(name, entry[name])
            shape = layout.check_output(name, output.dtype, output.shape)
            if key != name and layout.max_rows and keeps_state and shape[0] != 1:
                raise WrongReturn(f"returned {shape[0]} rows of state {name!r} for one step.")
            piece = OutputPart(OutputSlice((), shape), request.spec.home, key != name)
            (tensor,) = cutter(output, shape, [piece])
            if isinstance(tensor, Error):
                return tensor
            response[key] = tensor
    except WrongReturn as error:
        return WrongReturn(f"The model {error}")
    return response

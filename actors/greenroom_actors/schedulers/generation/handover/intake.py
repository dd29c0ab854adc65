"""Sets up the two halves of a request: the one that prefills, and the one that goes on."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.schedulers.generation import prompts
from greenroom_actors.schedulers.generation.draws import Drawn
from greenroom_actors.schedulers.generation.handover.cells import count_cells
from greenroom_actors.schedulers.generation.handover.format import (
    Array,
    Arrival,
    FirstDraw,
    Handover,
    Header,
    damaged,
    unpack,
)
from greenroom_actors.schedulers.generation.intake import Call, GenerationValidator
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.sampling import DEFAULT_SAMPLING, Sampling
from greenroom_actors.schedulers.generation.spec import Codec, Drafters, ModelSpec
from greenroom_actors.schedulers.generation.state import Slot


class HandoverValidator(GenerationValidator):
    """`identity` tells the model from others. It is complete once the weights have loaded."""

    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        codec: Codec,
        drafters: Drafters | None,
        identity: Mapping[str, str],
    ) -> None:
        super().__init__(spec, limits, codec, drafters)
        self._identity = identity

    def check(self, inputs: Call, options: Options | None) -> tuple[Call, InputSpec]:
        if isinstance(handover := inputs.prompt, bytes):
            raise InvalidRequest(
                "The prompt is bytes. Decode it if it is text, or pass gr.Handover(data) if it "
                "came from prefill."
            )
        if not isinstance(handover, Handover):
            return super().check(inputs, options)
        if inputs.prefills:
            raise InvalidRequest("A Handover is already prefilled. Give it to generate or stream.")
        extras = inputs.decoder_prompt, inputs.cross_attention_mask
        salted = options is not None and options.cache_salt
        if (
            inputs.sampling is not DEFAULT_SAMPLING
            or salted
            or any(part is not None for part in extras)
        ):
            raise InvalidRequest(
                "A Handover holds its whole request. Give sampling, cache_salt, decoder_prompt "
                "and cross_attention_mask to prefill, and leave them out here."
            )
        call, spec = super().check(inputs, options)
        return call, InputSpec(nbytes=spec.nbytes + len(handover.data))

    def make_slot(self, call: Call) -> Slot:
        if isinstance(call.prompt, Handover):
            return self._arriving(call, *unpack(call.prompt))
        return self._departing(call) if call.prefills else super().make_slot(call)

    def _departing(self, call: Call) -> Slot:
        """An ordinary request for one token, so it needs room for its prompt alone."""
        asked = call.sampling
        first_only = dataclasses.replace(
            asked, max_new_tokens=1, min_new_tokens=min(asked.min_new_tokens, 1)
        )
        slot = super().make_slot(replace(call, sampling=first_only))
        bias = slot.bias
        slot.departure = Header(
            model=self._model(),
            prompt=slot.prompt,
            chat=prompts.is_chat(call.prompt),
            sampling=_plain(asked),
            bias=None if bias is None else (Array.of(bias.tokens), Array.of(bias.values)),
            source=None if slot.source is None else Array.of(slot.source),
            cross_mask=None if slot.cross_mask is None else Array.of(slot.cross_mask),
            first=FirstDraw([], None, None),
            cached_tokens=0,
        )
        return slot

    def _arriving(self, call: Call, header: Header, cache: memoryview) -> Slot:
        """The request is checked as any other is, and then takes its first draw again."""
        self._check_model(header.model)
        call = replace(call, prompt=header.prompt, sampling=_sampling(header), chat=header.chat)
        if self._spec.encoder is not None:
            source: Any = [] if header.source is None else header.source.read()
            mask = header.cross_mask and header.cross_mask.read()
            call = replace(
                call, prompt=source, decoder_prompt=header.prompt, cross_attention_mask=mask
            )
        slot = super().make_slot(super().check(call, None)[0])
        cells = count_cells(self._limits, len(slot.prompt), slot.source_length)
        if len(cache) != (size := cells * self._spec.token_bytes):
            damaged(f"its prompt needs {size} bytes of cache, and it has {len(cache)}")
        # Nothing proves that these values came from this prompt, so no other request may use them.
        slot.keys = None
        slot.arrival = Arrival(np.frombuffer(cache, np.uint8), header.cached_tokens)
        if slot.drafting is not None:  # A first tree would start where the first token is.
            slot.drafting.tree = None
        (draw,) = slot.draws()  # This moves its generator on, as it did on the other side.
        slot.advance([self._drawn(header.first, draw.candidates)])
        return slot

    def _model(self) -> dict[str, str]:
        limits = self._limits
        windows = {layer: pool.window for pool in limits.pools for layer in pool.layers}
        return {
            **self._identity,
            "attention_windows": json.dumps([windows[layer] for layer in sorted(windows)]),
            "sink_tokens": str(limits.sink_tokens),
        }

    def _check_model(self, theirs: Mapping[str, str]) -> None:
        for name, ours in self._model().items():
            if theirs.get(name) != ours:
                raise InvalidRequest(
                    f"The hand-over is from a model that differs in its {name}: "
                    f"{theirs.get(name)} there, and {ours} here. Load both sides alike."
                )

    def _drawn(self, first: FirstDraw, candidates: int) -> Drawn:
        tokens, logprobs = first.tokens, first.logprobs
        if not (
            0 < len(tokens) <= max(candidates, 1)
            and all(0 <= token < self._spec.vocab_size for token in tokens)
            and (len(logprobs) == len(tokens) if logprobs is not None else not candidates)
            and not any(map(math.isnan, logprobs or ()))
        ):
            damaged("its first tokens do not fit its request")
        return Drawn(tokens, logprobs, first.top)


def _plain(sampling: Sampling) -> dict[str, Any]:
    values = {
        field.name: value
        for field in dataclasses.fields(Sampling)
        if field.name != "logit_bias" and (value := getattr(sampling, field.name)) is not None
        # `logprobs=0` equals its default, False, and means something else.
        if repr(value) != repr(field.default)
    }
    if isinstance(sampling.json_schema, Mapping):
        values["json_schema"] = json.dumps(dict(sampling.json_schema))
    # Here, and not in a step that others share, is where something that is not JSON fails.
    return dict(json.loads(json.dumps(values)))


def _sampling(header: Header) -> Sampling:
    try:
        bias = header.bias and dict(zip(*(array.read().tolist() for array in header.bias)))
        return Sampling(**header.sampling, logit_bias=bias)
    except TypeError as error:
        damaged(f"its sampling cannot be read: {error}")

"""Sets up the two halves of a request: the one that prefills, and the one that goes on."""

import dataclasses
import json
import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.core.request import InputSpec, Options
from greenroom_actors.schedulers.generation.adapters import find
from greenroom_actors.schedulers.generation.chat import ToolChoice
from greenroom_actors.schedulers.generation.handover.format import (
    Array,
    FirstToken,
    Handover,
    Header,
    Prefilled,
    damaged,
    unpack,
)
from greenroom_actors.schedulers.generation.handover.payload import count_slots
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.processor import GenerationInput, GenerationValidator
from greenroom_actors.schedulers.generation.sampling import DEFAULT_SAMPLING, SampleResult, Sampling
from greenroom_actors.schedulers.generation.spec import Drafters, ModelSpec, Tokenizer
from greenroom_actors.schedulers.generation.state import GenerationState


class HandoverValidator(GenerationValidator):
    """`identity` tells the model from others. It is complete once the weights have loaded."""

    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        tokenizer: Tokenizer,
        drafters: Drafters | None,
        identity: Mapping[str, str],
    ) -> None:
        super().__init__(spec, limits, tokenizer, drafters)
        self._identity = identity
        self._config_hash = sha256(msgspec.json.encode(spec.generation_config)).hexdigest()[:16]

    def check(
        self, inputs: GenerationInput, options: Options | None
    ) -> tuple[GenerationInput, InputSpec]:
        if isinstance(handover := inputs.prompt, bytes):
            raise InvalidRequest(
                "The prompt is bytes. Decode it if it is text, or pass gr.Handover(data) if it "
                "came from prefill."
            )
        if not isinstance(handover, Handover):
            return super().check(inputs, options)
        if inputs.prefills:
            raise InvalidRequest("A Handover is already prefilled. Give it to generate or stream.")
        extras = inputs.decoder_prompt, inputs.cross_attention_mask, inputs.adapter_name
        salted = options is not None and options.cache_salt
        if (
            inputs.sampling is not DEFAULT_SAMPLING
            or salted
            or any(part is not None for part in extras)
        ):
            raise InvalidRequest(
                "A Handover holds its whole request. Give sampling, cache_salt, adapter, "
                "decoder_prompt and cross_attention_mask to prefill, and leave them out here."
            )
        call, spec = super().check(inputs, options)
        return call, InputSpec(nbytes=spec.nbytes + len(handover.data))

    def make_state(self, call: GenerationInput) -> GenerationState:
        if isinstance(call.prompt, Handover):
            return self._arriving(call, *unpack(call.prompt))
        return self._departing(call) if call.prefills else super().make_state(call)

    def _departing(self, call: GenerationInput) -> GenerationState:
        """An ordinary request for one token, so it needs room for its prompt alone."""
        state = super().make_state(call)
        bias = state.rules.logit_bias
        state.departure = Header(
            model=self._model(call),
            prompt=state.prompt,
            chat=call.chat,
            sampling=_plain(call.sampling),
            bias=None if bias is None else (Array.of(bias.tokens), Array.of(bias.values)),
            source=None if state.source is None else Array.of(state.source),
            cross_mask=None if state.cross_mask is None else Array.of(state.cross_mask),
            first=FirstToken([], None, None),
            cached_tokens=0,
            adapter=call.adapter_name,
            tool_choice=_plain_choice(call.tool_choice),
        )
        return state

    def _arriving(
        self, call: GenerationInput, header: Header, cache: memoryview
    ) -> GenerationState:
        """It is checked as any request is, and then takes the first token that it came with."""
        call = replace(call, prompt=header.prompt, sampling=_sampling(header))
        call = replace(call, chat=header.chat, tool_choice=header.tool_choice)
        if header.adapter is not None:
            call = replace(call, adapter=find(self.adapters, header.adapter))
        self._check_model(header.model, call)
        if self._spec.encoder is not None:
            source: Any = [] if header.source is None else header.source.read()
            mask = header.cross_mask and header.cross_mask.read()
            call = replace(
                call, prompt=source, decoder_prompt=header.prompt, cross_attention_mask=mask
            )
        state = super().make_state(super().check(call, None)[0])
        slots = count_slots(self._limits, len(state.prompt), state.source_length)
        if len(cache) != (size := slots * self._spec.token_bytes):
            damaged(f"its prompt needs {size} bytes of cache, and it has {len(cache)}")
        if state.scores is not None:
            state.scores = header.scores
            if header.scores is None or state.unscored:
                damaged("its prompt_logprobs do not fit its prompt")
        # Nothing proves that these values came from this prompt, so no other request may use them.
        state.keys = None
        state.arrival = Prefilled(np.frombuffer(cache, np.uint8), header.cached_tokens)
        if state.drafting is not None:  # A first tree would start where the first token is.
            state.drafting.tree = None
        # This moves its random generator on, as it did on the other side.
        (request,) = state.sample_requests()
        state.advance([self._first_token(header.first, request.candidates)])
        return state

    def _model(self, call: GenerationInput) -> dict[str, str]:
        limits = self._limits
        windows = {layer: pool.window for pool in limits.pools for layer in pool.layers}
        model = {
            **self._identity,
            "attention_windows": json.dumps([windows[layer] for layer in sorted(windows)]),
            "sink_tokens": str(limits.sink_tokens),
        }
        if call.adapter is not None:  # Not apart, where an engine with no adapters would miss it.
            model["weights"] += f" with the adapter {call.adapter.digest.hex()[:32]}"
        if call.sampling.use_generation_config:
            model["generation config"] = self._config_hash
        return model

    def _check_model(self, theirs: Mapping[str, str], call: GenerationInput) -> None:
        for name, ours in self._model(call).items():
            if theirs.get(name) != ours:
                raise InvalidRequest(
                    f"The hand-over is from a model that differs in its {name}: "
                    f"{theirs.get(name)} there, and {ours} here. Load both sides alike."
                )

    def _first_token(self, first: FirstToken, candidates: int) -> SampleResult:
        tokens, logprobs = first.tokens, first.logprobs
        if not (
            0 < len(tokens) <= max(candidates, 1)
            and all(0 <= token < self._spec.vocab_size for token in tokens)
            and (len(logprobs) == len(tokens) if logprobs is not None else not candidates)
            and not any(map(math.isnan, logprobs or ()))
        ):
            damaged("its first tokens do not fit its request")
        return SampleResult(tokens, logprobs, first.top)


def _plain(sampling: Sampling) -> dict[str, Any]:
    """The language and the task are left out, since the prompt holds them."""
    values = {
        field.name: value
        for field in dataclasses.fields(Sampling)
        if field.name not in ("logit_bias", "language", "task")
        and (value := getattr(sampling, field.name)) is not None
        # `logprobs=0` equals its default, False, and means something else.
        if repr(value) != repr(field.default)
    }
    values["use_generation_config"] = sampling.use_generation_config
    if isinstance(sampling.json_schema, Mapping):
        values["json_schema"] = json.dumps(dict(sampling.json_schema))
    # Here, and not in a step that others share, is where something that is not JSON fails.
    return dict(json.loads(json.dumps(values)))


def _plain_choice(choice: ToolChoice | None) -> ToolChoice | None:
    """Here, too, is where a schema that is not JSON fails."""
    return choice and msgspec.json.decode(msgspec.json.encode(choice), type=ToolChoice)


def _sampling(header: Header) -> Sampling:
    try:
        bias = header.bias and dict(zip(*(array.read().tolist() for array in header.bias)))
        # A hand-over that does not mention the generation config was made without it.
        fields: dict[str, Any] = {"use_generation_config": False, **header.sampling}
        return Sampling(**fields, logit_bias=bias)
    except TypeError as error:
        damaged(f"its sampling cannot be read: {error}")

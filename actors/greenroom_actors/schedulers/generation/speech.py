"""Whisper's long-form decoding, by the rules of transformers' `generate`.

The encoder hears one window of 30 s. The decoder marks each segment with timestamps, and the next
window starts where the last whole segment ended. Each window has a `GenerationState` of its own,
and they are all one request.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom_actors.core.request import RequestId
from greenroom_actors.schedulers.generation.output.hypothesis import Hypothesis
from greenroom_actors.schedulers.generation.output.results import Beam, Completion, Segment, Usage
from greenroom_actors.schedulers.generation.spec import AudioFormat, Languages
from greenroom_actors.schedulers.generation.state import GenerationState

MakeState = Callable[[NDArray[np.float32], int | None], GenerationState]
"""From a window's features, and the language token of an earlier one."""

_FRAMES_PER_TIMESTAMP = 2  # The stride of the encoder's convolutions.


class Transcription:
    """`frames` is how many of the features' columns hold sound. It runs on the model's thread."""

    def __init__(
        self,
        features: NDArray[np.float32],
        frames: int,
        audio: AudioFormat,
        first_timestamp: int,
        languages: Languages | None,
        decode: Callable[[list[int]], str],
        make_state: MakeState,
    ) -> None:
        self._features = features
        self._frames = frames
        self._audio = audio
        self._first_timestamp = first_timestamp
        names = languages.ids.items() if languages else ()
        # Of a language's code and its names, the code comes first.
        self._codes = {token: name for name, token in reversed(list(names))}
        self._decode = decode
        self._make_state = make_state
        self._seek = 0  # The window's first frame.
        self._language: int | None = None
        self._segments: list[Segment] = []
        self._sent = 0
        self._prompt_tokens = self._completion_tokens = 0
        self._cut_short = False

    def next_state(self) -> GenerationState:
        size = self._audio.window_frames
        window = self._features[:, self._seek : self._seek + size]
        window = np.pad(window, [(0, 0), (0, size - window.shape[1])])
        state = self._make_state(window, self._language)
        state.windows = self
        return state

    def advance(
        self, state: GenerationState, request_id: RequestId, cached_tokens: int, streams: bool
    ) -> tuple[Completion | None, GenerationState | None]:
        """Take a finished window. Gives what the caller is due, and the next window if any."""
        self._language = next((t for t in reversed(state.prompt) if t in self._codes), None)
        if state.only_detects:
            return None, self.next_state()
        self._prompt_tokens += len(state.prompt) + state.source_length
        self._completion_tokens += len(state.outputs[0].tokens)
        self._seek += self._add_segments(state.outputs[0])
        if self._seek < self._frames:
            return self._delta(request_id, None) if streams else None, self.next_state()
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=cached_tokens,
        )
        return self._delta(request_id, usage), None

    def _add_segments(self, output: Hypothesis) -> int:
        """Gives how many frames they cover."""
        first, tokens = self._first_timestamp, output.tokens
        tokens = tokens[:-1] if tokens[-1] in output.rules.end_ids else tokens
        heard = min(self._frames - self._seek, self._audio.window_frames)
        timed = [token >= first for token in tokens]

        def frame(place: int) -> int:
            return (tokens[place] - first) * _FRAMES_PER_TIMESTAMP

        # Two timestamps in a row end one segment and begin the next.
        cuts = [place for place in range(1, len(tokens)) if timed[place - 1] and timed[place]]
        if not cuts:
            last = max((frame(place) for place in range(len(tokens)) if timed[place]), default=0)
            self._add(output, slice(len(tokens)), 0, last or heard)
            self._cut_short |= output.finish_reason == "length"
            return heard
        closed = timed[-2:] == [False, True]  # No speech follows the last segment.
        for start, stop in pairwise([0, *cuts, len(tokens)] if closed else [0, *cuts]):
            kept = stop + (stop == cuts[-1] and not closed)
            self._add(output, slice(start, kept), frame(start), frame(stop - 1))
        self._cut_short |= closed and output.finish_reason == "length"
        return heard if closed else max(frame(cuts[-1] - 1), 1)

    def _add(self, output: Hypothesis, part: slice, start: int, end: int) -> None:
        audio, tokens = self._audio, output.tokens[part]
        self._segments.append(
            Segment(
                start=round((self._seek + start) * audio.frame_seconds, 3),
                end=round((self._seek + end) * audio.frame_seconds, 3),
                text=self._decode([t for t in tokens if t < self._first_timestamp]),
                token_ids=tokens,
                logprobs=output.logprobs[part] or None,
                top_logprobs=output.top_logprobs[part] or None,
            )
        )

    def _delta(self, request_id: RequestId, usage: Usage | None) -> Completion:
        new, self._sent = self._segments[self._sent :], len(self._segments)
        reason = None if usage is None else "length" if self._cut_short else "stop"
        return Completion(
            **_joined(new, reason),
            id=request_id,
            prompt_tokens=self._prompt_tokens,
            usage=usage,
            beams=() if usage is None else (Beam(**_joined(self._segments, reason)),),
            segments=tuple(new),
            language=None if self._language is None else self._codes[self._language],
        )


def _joined(segments: list[Segment], finish_reason: str | None) -> dict[str, Any]:
    """The fields of a `Beam`."""
    logprobs = [logprob for segment in segments for logprob in segment.logprobs or ()]
    tops = [top.copy() for segment in segments for top in segment.top_logprobs or ()]
    return {
        "text": "".join(segment.text for segment in segments),
        "token_ids": [token for segment in segments for token in segment.token_ids],
        "finish_reason": finish_reason,
        "logprobs": logprobs or None,
        "top_logprobs": tops or None,
    }

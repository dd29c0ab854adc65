"""`/v1/audio/transcriptions` and `/translations`: from an uploaded file to Whisper, and back."""

import html
import io
import math
import zlib
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from statistics import fmean
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from greenroom.api.llm.handle import LLMHandle
from greenroom.server.embeddings import new_request_id
from greenroom.server.errors import NotFound, TooLarge
from greenroom.server.frontend import Frontend
from greenroom.server.http.disconnect import CancelOnDisconnect
from greenroom.server.http.requests import PERMIT, read_body
from greenroom.server.http.responses import EventStream, json_response
from greenroom.server.limits import RequestPermit
from greenroom.server.openai.errors import error_body
from greenroom.server.openai.replies import Json
from greenroom.server.openai.requests import StrictBody
from greenroom_actors.core.errors import InvalidRequest
from greenroom_actors.schedulers.generation.output.results import Completion, Segment
from greenroom_actors.schedulers.generation.sampling import Sampling
from greenroom_runtime.extras import require

MAX_FORM_FIELDS = 64
MAX_FIELD_BYTES = 2**16

# FFmpeg also reads playlists, by which an upload could have it open other files and addresses.
_OPEN_OPTIONS = {
    "format_whitelist": "aac,aiff,flac,matroska,mov,mp3,mpeg,ogg,wav",
    "protocol_whitelist": "none",
}
_SLICE_SECONDS = 30  # Decoded in one turn on a shared thread.
_TIMED_FORMATS = "verbose_json", "srt", "vtt"


class TranscriptionBody(StrictBody, kw_only=True):
    model: str
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = []
    stream: bool = False
    # Not OpenAI's.
    seed: int | None = None
    cache_salt: str = ""
    priority: int = 0

    def sampling(self, task: str) -> Sampling:
        timed = self.response_format in _TIMED_FORMATS
        if timed and self.stream:
            raise InvalidRequest(f"A stream is plain text, so it cannot be {self.response_format}.")
        if self.timestamp_granularities and not timed:
            raise InvalidRequest("timestamp_granularities needs the format verbose_json.")
        return Sampling(
            task=task,
            language=self.language,
            initial_prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            timestamps=timed or None,
            logprobs=self.response_format == "verbose_json",
        )


class AudioRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[Route]:
        tasks = {"transcriptions": "transcribe", "translations": "translate"}
        return [
            Route(f"/v1/audio/{name}", partial(self._answer, task), methods=["POST"])
            for name, task in tasks.items()
        ]

    async def _answer(self, task: str, request: Request) -> Response:
        try:
            require_decoders("This route")
        except ImportError as error:
            raise NotFound(str(error)) from None
        frontend, scope, headers = self._frontend, request.scope, dict(request.scope["headers"])
        form = await read_body(headers, scope, request.receive, frontend.limits)
        body, file = await frontend.run(True, _read_form, headers.get(b"content-type", b""), form)
        sampling, llm = body.sampling(task), frontend.find(body.model)[1]
        if not isinstance(llm, LLMHandle) or (audio := llm.tokenizer.audio) is None:
            raise InvalidRequest(f"This route needs a Whisper, and {body.model!r} is not one.")
        with CancelOnDisconnect(request.receive):
            samples = await self._samples(file, audio.sampling_rate, scope[PERMIT])
            frontend.find(body.model, permit=scope[PERMIT])
            options: Json = {"priority": body.priority, "cache_salt": body.cache_salt}
            options["request_id"] = new_request_id()
            if body.stream:
                return EventStream(_events(llm, samples, sampling, options), error_body)
            result = await llm.generate(samples, sampling, **options)
            seconds = len(samples) / audio.sampling_rate
            response = await frontend.run(len(result.segments) > 32, _reply, body, result, seconds)
        response.headers["x-request-id"] = options["request_id"]
        return response

    async def _samples(self, file: bytes, rate: int, permit: RequestPermit) -> NDArray[np.float32]:
        frontend, sound = self._frontend, bytearray()
        slices = _decode(file, rate, frontend.limits.max_audio_seconds)
        while (piece := await frontend.run(True, next, slices, None)) is not None:
            permit.add(2 * len(piece))  # As floats, it takes twice as much.
            sound += piece
        if not sound:
            raise InvalidRequest("The file holds no sound.")
        return await frontend.run(
            True, np.divide, np.frombuffer(sound, np.int16), np.float32(2**15)
        )


def require_decoders(needed_for: str) -> None:
    for module in "av", "python_multipart":
        require(module, extra="speech", needed_for=needed_for)


def _read_form(content_type: bytes, form: bytes) -> tuple[TranscriptionBody, bytes]:
    import python_multipart

    if not content_type.lower().startswith(b"multipart/form-data"):
        raise InvalidRequest("Send multipart/form-data, with the sound as the file named 'file'.")
    parts: list[Any] = []

    def add(part: Any) -> None:
        parts.append(part)
        if len(parts) > MAX_FORM_FIELDS:
            raise TooLarge(f"The form has more than {MAX_FORM_FIELDS} fields.")

    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(form)}
        headers = {"Content-Type": content_type}
        parser = python_multipart.create_form_parser(headers, add, add, in_memory)
        parser.write(form)
        fields, file = _fields(parts)
        return msgspec.convert(fields, TranscriptionBody, strict=False), file
    except InvalidRequest:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"The form has a mistake: {error}.") from None


def _fields(parts: list[Any]) -> tuple[Json, bytes]:
    fields: Json = {}
    file = None
    for part in parts:
        name = (part.field_name or b"").decode()
        value = part.file_object.getvalue() if hasattr(part, "file_object") else part.value
        if name == "file":
            file = value
        elif len(value or b"") > MAX_FIELD_BYTES:
            raise TooLarge(f"The field {name!r:.80} has more than {MAX_FIELD_BYTES:,} bytes.")
        elif value and name.endswith("[]"):
            fields[name[:-2]] = [*fields.get(name[:-2], ()), value.decode()]
        elif value:
            fields[name] = value.decode()
    if not file:
        raise InvalidRequest("The form has no 'file', or it is empty.")
    return fields, file


def _decode(file: bytes, rate: int, max_seconds: float) -> Iterator[bytes]:
    """The file's first sound track as 16-bit mono, a slice at a time."""
    import av

    resampler, seconds, given = av.AudioResampler("s16", "mono", rate), 0.0, 0.0
    frames: list[Any] = []
    try:
        with av.open(io.BytesIO(file), "r", container_options=_OPEN_OPTIONS) as container:
            if not container.streams.audio:
                return
            for frame in container.decode(audio=0):
                # Before resampling, which at a very low rate makes a great deal out of little.
                if (seconds := seconds + frame.samples / frame.sample_rate) > max_seconds:
                    raise TooLarge(
                        f"The sound is longer than {max_seconds:g} s, which is max_audio_seconds. "
                        "Split it, or raise the limit."
                    )
                frames += resampler.resample(frame)
                if seconds - given > _SLICE_SECONDS:
                    yield b"".join(each.to_ndarray().tobytes() for each in frames)
                    frames, given = [], seconds
            frames += resampler.resample(None)
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError, ZeroDivisionError) as error:
        raise InvalidRequest(
            f"The file cannot be decoded: {getattr(error, 'strerror', None) or error}. Send WAV, "
            "MP3, FLAC, Ogg, MP4, M4A, WebM, MPEG, AAC or AIFF."
        ) from None
    yield b"".join(each.to_ndarray().tobytes() for each in frames)


async def _events(
    llm: LLMHandle, samples: NDArray[np.float32], sampling: Sampling, options: Json
) -> AsyncGenerator[object, None]:
    text = ""
    async with llm.stream(samples, sampling, **options) as deltas:
        async for delta in deltas:
            if new := delta.text if text else delta.text.lstrip():
                text += new
                yield {"type": "transcript.text.delta", "delta": new}
    yield {"type": "transcript.text.done", "text": text}


def _reply(body: TranscriptionBody, result: Completion, seconds: float) -> Response:
    text, segments = result.text.strip(), [s for s in result.segments if s.text.strip()]
    document: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match body.response_format:
        case "text":
            return PlainTextResponse(f"{text}\n")
        case "srt":
            cues = (f"{n}\n{_cue(segment, ',')}" for n, segment in enumerate(segments, 1))
            return PlainTextResponse("".join(cues))
        case "vtt":
            cues = (_cue(segment, ".", escapes=True) for segment in segments)
            return Response("WEBVTT\n\n" + "".join(cues), media_type="text/vtt")
        case "verbose_json":
            # Only a model for English alone names no language.
            document |= {"language": result.language or "en", "duration": seconds}
            document["segments"] = [
                {"id": number, "temperature": body.temperature or 0.0} | _described(segment)
                for number, segment in enumerate(segments)
            ]
    return json_response(document)


def _described(segment: Segment) -> Json:
    raw = segment.text.encode()
    return {
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "avg_logprob": fmean(segment.logprobs or ()),
        "compression_ratio": len(raw) / len(zlib.compress(raw)),
    }


def _cue(segment: Segment, decimal_mark: str, *, escapes: bool = False) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        time = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{time}{decimal_mark}{milliseconds:03}"

    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if escapes else text.replace("-->", "->")
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"

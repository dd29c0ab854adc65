"""Whisper on long sound, against transformers, and behind `/v1/audio` for the `openai` client.

speech.opus is fifteen sentences that espeak-ng reads, in 62 s.
"""

import asyncio
import io
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest
import pytest_asyncio
import torch
import transformers as tf

import greenroom as gr
from generation.tiny import loaded
from serving.live import direct, listening
from support import until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.filterwarnings("ignore:depre")]

WHISPER, RATE = "openai/whisper-tiny", 16_000
FILE = Path(__file__).with_name("speech.opus")


def samples():
    resample = av.AudioResampler("flt", "mono", RATE).resample
    with av.open(FILE) as file:
        return np.hstack(
            [f.to_ndarray()[0] for frame in file.decode(audio=0) for f in resample(frame)]
        )


def encoded(sound, container, codec, rate=48_000):
    """As stereo, at another rate."""
    frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def reference(sound, prompt=None, **options):
    """transformers' segments, as (start, end, tokens)."""
    processor = tf.AutoProcessor.from_pretrained(WHISPER)
    long = {"truncation": False, "padding": "longest"} if len(sound) > 30 * RATE else {}
    inputs = processor(
        sound, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **long
    )
    if prompt:
        options["prompt_ids"] = torch.tensor(processor.get_prompt_ids(prompt))
    model = tf.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    (found,) = model.generate(**inputs, return_timestamps=True, return_segments=True, **options)[
        "segments"
    ]
    return [
        (round(float(s["start"]), 2), round(float(s["end"]), 2), s["tokens"].tolist())
        for s in found
    ]


def timed(segments):
    return [(segment.start, segment.end, segment.token_ids) for segment in segments]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served():
    async with loaded(WHISPER) as (engine, llm), listening(gr.inference_app(engine)) as address:
        async with openai.AsyncOpenAI(base_url=f"http://{address}/v1", api_key="k") as client:
            yield SimpleNamespace(engine=engine, llm=llm, audio=client.audio, sound=samples())


async def test_long_sound_gives_transformers_segments_whole_and_streamed(served):
    async def streamed():
        async with served.llm.stream(served.sound) as deltas:
            return [delta async for delta in deltas]

    result, deltas = await asyncio.gather(served.llm.generate(served.sound), streamed())
    assert timed(result.segments) == reference(served.sound)
    assert "stage manager" in result.text and "wonderful evening" in result.text
    assert (result.language, result.finish_reason) == ("en", "stop")
    assert len(deltas) == 3 and [s for delta in deltas for s in delta.segments] == [
        *result.segments
    ]
    progress = served.engine.explain(result.id).generation
    assert progress.new_tokens == result.usage.completion_tokens
    assert progress.prompt_tokens == result.usage.prompt_tokens


async def test_leaving_between_two_windows_ends_the_request(served):
    async with served.llm.stream(served.sound, gr.Sampling(max_new_tokens=2)) as deltas:
        first = await anext(deltas)
    await until(lambda: not served.engine.stats().models["m"].generation.blocks_in_use)
    assert served.engine.explain(first.id).outcome == "cancelled"


async def test_short_sound_with_timestamps_and_an_initial_prompt(served):
    sound, prompt = served.sound[: 9 * RATE], "Greenroom, Stage Manager."
    result = await served.llm.generate(sound, gr.Sampling(timestamps=True, initial_prompt=prompt))
    assert timed(result.segments) == reference(sound, prompt)
    with pytest.raises(gr.InvalidRequest, match="do not work with a stop"):
        await served.llm.generate(sound, gr.Sampling(timestamps=True, stop="."))


async def test_the_client_gets_each_form_of_reply(served):
    call = {
        "model": "m",
        "file": encoded(served.sound[: 9 * RATE], "wav", "pcm_s16le"),
        "language": "en",
    }
    create = served.audio.transcriptions.create
    plain = await create(**call)
    assert plain.text.startswith("The stage manager") and plain.usage.seconds == 9
    assert await create(**call, response_format="text") == f"{plain.text}\n"
    *deltas, done = [event async for event in await create(**call, stream=True)]
    assert "".join(event.delta for event in deltas) == done.text == plain.text
    verbose = await create(
        **call, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert verbose.duration == pytest.approx(9, abs=0.01) and verbose.language == "en"
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    first = verbose.segments[0]
    assert -1 < first.avg_logprob < 0 == first.start
    cue = f"00:00:00.000 --> 00:00:{first.end:06.3f}"
    assert (await create(**call, response_format="vtt")).startswith(f"WEBVTT\n\n{cue}\nThe stage")
    assert (await create(**call, response_format="srt")).startswith(
        f"1\n{cue.replace('.', ',')}\nThe"
    )
    assert "stage" in (await served.audio.translations.create(model="m", file=call["file"])).text


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "mp3"), ("flac", "flac"), ("mp4", "aac"), ("webm", "libopus"), ("ogg", "libopus")],
)
async def test_common_formats_are_decoded(served, container, codec):
    file = encoded(served.sound[: 2 * RATE], container, codec)
    reply = await served.audio.transcriptions.create(model="m", file=file, language="en")
    assert "stage manager" in reply.text


async def test_a_bad_upload_is_refused_with_the_cause(served, tmp_path, monkeypatch):
    good = encoded(served.sound[:RATE], "wav", "pcm_s16le")
    (tmp_path / "other.wav").write_bytes(good)
    monkeypatch.chdir(tmp_path)
    limits = gr.ServerLimits(max_audio_seconds=40)
    async with direct(served.engine, limits=limits) as client:
        for file, fields, status, cause in [
            (FILE.read_bytes(), {}, 413, "longer than 40 s, which is max_audio_seconds"),
            (b"not sound" * 99, {}, 400, "cannot be decoded"),
            (b"ffconcat version 1.0\nfile other.wav\n", {}, 400, "cannot be decoded"),
            (good[:78], {}, 400, "no sound"),
            (b"", {}, 400, "no 'file'"),
            (good, {"model": "absent"}, 404, "absent"),
            (good, {"language": "xx"}, 400, "no language 'xx'"),
            (good, {"temperature": "warm"}, 400, "temperature"),
            (good, {"timestamp_granularities[]": "word"}, 400, "'word'"),
            (good, {"keywords[]": "a"}, 400, "keywords"),
            (good, {"x": ["y"] * 64}, 413, "more than 64 fields"),
        ]:
            reply = await client.post(
                "/v1/audio/transcriptions", data={"model": "m"} | fields, files={"file": file}
            )
            assert reply.status_code == status and cause in reply.json()["error"]["message"], (
                reply.text
            )
        reply = await client.post("/v1/audio/transcriptions", json={"model": "m"})
        assert "multipart/form-data" in reply.text

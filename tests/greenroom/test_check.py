import io
import os
import subprocess
import sys
import warnings

import pytest

from greenroom.triton.check import check

DYNAMIC = """
name: "ranker"
backend: "onnxruntime" runtime: "libtriton_onnxruntime.so"
max_batch_size: 8
input { name: "ids" data_type: TYPE_INT64 dims: [-1] allow_ragged_batch: true }
input { name: "bias" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } optional: true }
output { name: "scores" data_type: TYPE_FP32 dims: [-1] }
batch_input { target_name: "sizes" data_type: TYPE_INT32 source_input: "ids" }
batch_output { target_name: "scores" source_input: "ids" }
dynamic_batching {
  preferred_batch_size: [2, 4]
  max_queue_delay_microseconds: 1500
  priority_levels: 3
  default_priority_level: 2
  default_queue_policy { max_queue_size: 100 default_timeout_microseconds: 2000000 }
  priority_queue_policy { key: 1 value { allow_timeout_override: true timeout_action: DELAY } }
}
instance_group { count: 2 kind: KIND_GPU gpus: 1 rate_limiter { resources { name: "r" count: 3 } } }
response_cache { enable: true }
model_warmup {
  batch_size: 2
  inputs { key: "ids" value { data_type: TYPE_INT64 dims: 5 zero_data: true } }
}
"""

DYNAMIC_MEANS = """
Files:
  model.onnx in each version's folder, run by onnxruntime

Inputs:
  ids: INT64 [rows, any], ragged (flattened and joined)
  bias: FP32 [rows, 1], [rows] to the model, optional
  sizes: INT32, made for each batch: each request's element count of ids

Outputs:
  scores: FP32 [rows, any], cut to each request's ids

Scheduler:
  dynamic batching, up to 8 rows in a batch
  repeated requests are answered from a cache of 64 MiB

A batch leaves, once an instance is free:
  when it has exactly 2 or 4 rows (the largest that it can)
  when 4 rows could go
  when the next request cannot join it (too many rows, or other shapes)
  when its oldest request has waited 1.5 ms

Queue:
  3 priority levels; 1 goes first, and the default is 2
  level 1: no size limit; no timeout; a request may set a timeout, and is then moved behind the \
others
  each other level: holds 100 requests; a request is rejected after 2 s; a request's own timeout \
is not used
  greenroom's own limit: 131,072 requests and 4 GiB of inputs pending

Instances:
  2 on GPU 1; a batch holds 3 of r, at priority 1

Warm-up:
  ids [2, 5], run 1 time

No effect in greenroom:
  runtime (line 3)
"""

ENSEMBLE = """
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
ensemble_scheduling { step [
  { model_name: "b" input_map { key: "in" value: "t" } output_map { key: "out" value: "y" } },
  { model_name: "a" model_version: 2
    input_map { key: "in" value: "x" } output_map { key: "out" value: "t" } }
] }
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(text):
        (tmp_path / "config.pbtxt").write_text(text, encoding="utf-8")
        with warnings.catch_warnings(action="error", category=UserWarning):
            return check(str(tmp_path)), *capsys.readouterr()

    return run


def test_a_config_is_told_in_plain_words(run, tmp_path):
    assert run(DYNAMIC) == (0, f"{tmp_path} is a valid config for ranker.\n{DYNAMIC_MEANS}", "")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max_batch_size: 4", "requests of up to 4 rows run singly"),
        ("max_batch_size: 4", "1 on every GPU, or on the CPU where there is none"),
        ("version_policy { all { } }", "Files:\n  the versions served: all"),
        ("version_policy { latest { num_versions: 3 } }", "served: the latest 3"),
        ("version_policy { specific { versions: [4, 2] } }", "served: 2, 4"),
        ('platform: "tensorrt_plan"', "the backend is tensorrt, and a repository can run only"),
        ('backend: "python" default_model_filename: "a.py"', "a.py in each version's folder"),
        (ENSEMBLE, "an ensemble: each step is queued and batched by its own model"),
        (ENSEMBLE, "  a version 2 takes in=x, and gives t=out\n  b takes in=t, and gives y=out\n"),
        ("dynamic_batching { }", "max_batch_size is 0"),
        ("max_batch_size: 4 dynamic_batching { }", "at once, with whatever is waiting\n"),
        ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 2 }", "cut to 2 rows"),
        ("dynamic_batching { preserve_ordering: true }", "in the order that their batches left"),
        ("model_transaction_policy { decoupled: true }", "any number of responses"),
        ("max_batch_size: 4 sequence_batching { }", "(Direct): an instance holds 4 sequences"),
        ("sequence_batching { }", "expires after 1 s idle"),
        ("sequence_batching { direct { minimum_slot_utilization: 0.5 } }", "it needs both"),
        (
            "sequence_batching { direct { minimum_slot_utilization: 0.6 "
            "max_queue_delay_microseconds: 50 } }",
            "when 60% of its slots have a step ready\n  when its oldest step has waited 0.05 ms",
        ),
        (
            "max_batch_size: 2 sequence_batching { oldest { max_candidate_sequences: 9 } }",
            "(Oldest): an instance holds 9 sequences, up to 2 in a batch",
        ),
        (
            'sequence_batching { control_input { name: "S" control { int32_false_true: [3,7] } } }',
            "control S: START as INT32, 7 if so and 3 if not",
        ),
        (
            'sequence_batching { state { input_name: "h" output_name: "g" data_type: TYPE_FP32 '
            "dims: 2 } }",
            "state h: FP32 [2], the last step's g; no initial state",
        ),
    ],
)
def test_each_setting_is_told(run, text, said):
    status, out, _ = run(text)
    assert status == 0
    assert said in out


def test_a_mistake_is_one_line_on_stderr(run, tmp_path):
    assert run("\nmax_bach_size: 8") == (
        1,
        "",
        f"{tmp_path / 'config.pbtxt'}:2: there is no field 'max_bach_size'; did you mean "
        "'max_batch_size'?\n",
    )


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (r'name: "\033[2J\n\302\233\342\200\256"', 0),
        ('parameters { key: "\x1b]0;x\x07" value { string_value: "a\\rb" } }', 0),
        ('max_batch_size: "\x1b[2J"', 1),
        (r'input { name: "\033[2J" }', 1),
    ],
)
def test_a_file_cannot_steer_the_terminal(run, text, status):
    got, out, err = run(text)
    assert got == status
    assert "\\x1b" in out + err
    assert (out + err).replace("\n", "").isprintable()


def test_nor_can_a_path(capsys):
    assert check("no\x1b[2Jsuch") == 1
    assert capsys.readouterr().err.startswith("no\\x1b[2Jsuch: cannot be read")


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "config.pbtxt").write_text('name: "mod\xe8le"', encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert check(str(tmp_path)) == 0
    terminal.seek(0)
    assert "for mod\\xe8le." in terminal.read()


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf.text_format", None)
    status, _, err = run("max_batch_size: 1")
    assert status == 1
    assert "'triton' extra" in err


def test_a_reader_that_has_gone_causes_no_traceback(tmp_path):
    (tmp_path / "config.pbtxt").write_text("max_batch_size: 1")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "greenroom", "check", tmp_path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")

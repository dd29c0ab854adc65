import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from greenroom_actors.config import (
    BatchInput,
    BatchOutput,
    Control,
    Direct,
    DynamicBatching,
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
)
from greenroom_actors.config.checks import MAX_SECONDS
from greenroom_actors.config.pbtxt import read_config_and_ignored
from greenroom_actors.config.pbtxt.files import MAX_FILE_BYTES
from greenroom_actors.core.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PUBLIC = Path(__file__).resolve().parents[3] / "shared" / "triton" / "configs"

X = 'input { name: "x" data_type: TYPE_FP32 dims: [-1] }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: [-1] }'

DYNAMIC = """\
# Caf\xe9 ranking.
name: "ranker"
max_batch_size: 8
input [
  { name: "ids" data_type: TYPE_INT64 dims: [ -1 ] allow_ragged_batch: true },
  { name: "text", data_type: TYPE_STRING; dims: 1 reshape: { shape: [] } optional: True }
]
output < name: 'sco' "res" data_type: TYPE_BF16 dims: [ -1 ] >
batch_input { kind: BATCH_ITEM_SHAPE target_name: ["a", "b"] data_type: TYPE_INT32
              source_input: "ids" }
batch_output { target_name: "scores" source_input: "ids" }
dynamic_batching {
  preferred_batch_size: [ 2, 4 ]
  max_queue_delay_microseconds: 1500
  priority_levels: 3
  default_priority_level: 2
  default_queue_policy { max_queue_size: 0x10 default_timeout_microseconds: 2000000 }
  priority_queue_policy { key: 1 value { allow_timeout_override: true timeout_action: DELAY } }
}
instance_group {
  count: 2 kind: KIND_CPU
  rate_limiter { resources [{ name: "r" count: 3 }, { name: "g" global: true count: 1 }] }
}
response_cache { enable: true }
parameters { key: "beam" value { string_value: "4 # wide" } }
"""

SEQUENCE = """\
max_batch_size: 5
sequence_batching {
  max_sequence_idle_microseconds: 5000000
  iterative_sequence: true
  direct { max_queue_delay_microseconds: 100 minimum_slot_utilization: 0.6 }
  control_input [
    { name: "S" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [ -1, 0.1 ] } },
    { name: "E" control { kind: CONTROL_SEQUENCE_END bool_false_true: [ true, false ] } },
    { name: "R" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [ 10, 20 ] } },
    { name: "I" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
  ]
  state {
    input_name: "h" output_name: "next_h" data_type: TYPE_FP32 dims: [ -1 ]
    initial_state { name: "zeros" data_type: TYPE_FP32 dims: [ 2 ] zero_data: true }
  }
}
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "config.pbtxt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def read(write):
    return lambda text: ModelConfig.from_pbtxt(write(text))


def sequences(text):
    return f"sequence_batching {{ {text} }}"


def control(text):
    return sequences(f'control_input {{ name: "c" control {{ {text} }} }}')


def initial_state(text):
    state = 'input_name: "h" output_name: "g" data_type: TYPE_INT32 dims: 2'
    return sequences(f"state {{ {state} initial_state {{ {text} }} }}")


def state_file(name):
    return initial_state(f'name: "i" data_type: TYPE_INT32 dims: 2 data_file: "{name}"')


def warmup(value, rows=1, key="x"):
    return f'model_warmup {{ batch_size: {rows} inputs {{ key: "{key}" value {{ {value} }} }} }}'


def test_a_dynamic_config_is_carried_over(read):
    assert read(DYNAMIC) == ModelConfig(
        name="ranker",
        max_batch_size=8,
        inputs=[
            Input("ids", "INT64", [-1], allow_ragged_batch=True),
            Input("text", "BYTES", [1], reshape=[], optional=True),
        ],
        outputs=[Output("scores", "BF16", [-1])],
        batch_input=[BatchInput("BATCH_ITEM_SHAPE", name, "INT32", "ids") for name in "ab"],
        batch_output=[BatchOutput("scores", "ids")],
        dynamic_batching=DynamicBatching(
            preferred_batch_size=[2, 4],
            max_queue_delay=0.0015,
            priority_levels=3,
            default_priority_level=2,
            default_queue_policy=QueuePolicy(
                max_queue_size=16, default_timeout=2, allow_timeout_override=False
            ),
            priority_queue_policy={1: QueuePolicy(timeout_action="DELAY")},
        ),
        instance_group=[
            InstanceGroup(2, "cpu", RateLimiter(resources={"r": 3}, global_resources={"g": 1}))
        ],
        response_cache=ResponseCache(),
        parameters={"beam": "4 # wide"},
    )


def test_a_sequence_config_is_carried_over(read):
    assert read(SEQUENCE).sequence_batching == SequenceBatching(
        direct=Direct(max_queue_delay=0.0001, minimum_slot_utilization=0.6),
        max_sequence_idle=5,
        iterative_sequence=True,
        control_input=[
            Control("S", "START", "FP32", false_true=[-1, 0.1]),
            Control("E", "END", "BOOL", false_true=[True, False]),
            Control("R", "READY", "INT32", false_true=[10, 20]),
            Control("I", "CORRID", "BYTES"),
        ],
        state=[State("h", "next_h", "FP32", [-1], initial_state=InitialState([2]))],
    )


def test_what_is_left_out_means_what_it_means_to_triton(read):
    assert read("max_batch_size: 8").dynamic_batching is False
    assert read("dynamic_batching {}").dynamic_batching == DynamicBatching(
        default_queue_policy=QueuePolicy(allow_timeout_override=False)
    )
    assert read(sequences("")).sequence_batching == SequenceBatching(direct=Direct())
    oldest = read("max_batch_size: 8 " + sequences("oldest {}")).sequence_batching
    assert oldest == SequenceBatching(oldest=Oldest(max_candidate_sequences=8))
    assert read("response_cache {}").response_cache is None


def test_a_decoupled_model_is_marked(read):
    assert read("model_transaction_policy { decoupled: true }").decoupled


def test_the_largest_duration_is_the_longest_that_we_have(read):
    config = read(sequences(f"max_sequence_idle_microseconds: {2**64 - 1}"))
    assert config.sequence_batching.max_sequence_idle == MAX_SECONDS


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("[]", [(1, "auto")]),
        ("{ count: 3 }", [(3, "auto")]),
        ("{ kind: KIND_MODEL }", [(1, "cpu")]),
        ("{ kind: KIND_CPU count: -1 }", [(1, "cpu")]),
        ("{ kind: KIND_GPU count: 2 }", [(2, "cuda:all")]),
        ("{ kind: KIND_GPU count: 2 gpus: [0, 3] }", [(2, "cuda:0"), (2, "cuda:3")]),
        ("{ gpus: 1 }", [(1, "cuda:1")]),
    ],
)
def test_kinds_become_devices(read, group, expected):
    groups = read(f"instance_group {group}").instance_group
    assert [(group.count, group.device) for group in groups] == expected


def test_one_warning_names_every_field_with_no_effect_and_points_at_the_caller(write):
    path = write(
        'backend: "onnxruntime"\nruntime: ""\noptimization { graph { level: 1 } }\n'
        'output { name: "y" data_type: TYPE_FP32 dims: 1\nlabel_filename: "labels" }'
    )
    with pytest.warns(UserWarning) as caught:
        ModelConfig.from_pbtxt(path)
    assert [str(warning.message) for warning in caught] == [
        f"{path}: these fields have no effect in greenroom: "
        "optimization (line 3), output.label_filename (line 5)."
    ]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("kept", "extra", "named"),
    [
        ("dynamic_batching { %s }", "default_priority_level: 2", "default_priority_level"),
        ("dynamic_batching { %s }", "priority_queue_policy { key: 4 }", "levels is not set"),
        ("instance_group { count: 2 } %s", "instance_group { passive: true }", "passive"),
        (f"{X} %s", X, "an earlier input"),
        (f"{Y} %s", Y, "an earlier output"),
        (control("int32_false_true: [0, 1]") + " %s", X.replace('"x"', '"c"'), "supplies 'c'"),
        (control("int32_false_true: [0, 1] %s"), "data_type: TYPE_FP32", "control.data_type"),
        (sequences("%s"), 'control_input { name: "c" }', "no control"),
        (X.replace("}", "is_shape_tensor: true %s }"), "allow_ragged_batch: true", "ragged"),
        (f"{X} %s", 'batch_output { source_input: "x" }', "no target_name"),
        (f"{X} %s", 'model_warmup { name: "w" }', "no batch_size"),
        ('%s parameters { key: "a" }', 'parameters { key: "a" value { } }', "same key"),
    ],
)
def test_a_setting_that_triton_passes_over_is_dropped_and_named(read, kept, extra, named):
    with pytest.warns(UserWarning, match=named):
        config = read(kept % extra)
    assert config == read(kept % "")


ZEROS = "data_type: TYPE_FP32 dims: 2 zero_data: true"
BATCH_INPUT = 'batch_input { target_name: "n" data_type: TYPE_INT32 source_input: "x" }'
START = 'control_input { name: "%s" control { int32_false_true: [0, 1] } }'

# The mistake is on the line that follows "|".
MISTAKES = [
    ("|max_bach_size: 8", "did you mean 'max_batch_size'?"),
    ("|inputs { }", "did you mean 'input'?"),
    ("dynamic_batching { |max_queue_delay: 1 }", "did you mean 'max_queue_delay_microseconds'?"),
    ("|preferred_batch_size: 4", "it belongs inside dynamic_batching"),
    ("dynamic_batching { |instance_group { }", "is the '}' that closes line 2 missing?"),
    ("response_cache { |zzz: 1 }", "the fields here are enable"),
    ("dynamic_batching { |priority_levels: 0\n\n", "closes line 2, but found the end of the file"),
    ("dynamic_batching { } |}", "expected a field name, but found '}'"),
    ("input [ { } |{ } ]", "expected ',' or the ']'"),
    ("|max_batch_size = 8", "expected ':' after max_batch_size"),
    ("|dynamic_batching: true", "expected '{'"),
    ("|// note", "a comment starts with #"),
    ("|\x1b[32mname", "a terminal escape code"),
    ("|name: \u201cm\u201d", "curly quote"),
    ('|name: "m\nmax_batch_size: 1', "quotes that close on the same line"),
    ("|max_batch_size: 1.5", "a whole number"),
    ("|max_batch_size: 1_0", "a whole number"),
    ("|max_batch_size: 4294967296", "a whole number of 32 bits"),
    ("dynamic_batching { |max_queue_delay_microseconds: -1 }", "a whole number from 0"),
    ("response_cache { |enable: yes }", "true or false"),
    ("input { |data_type: FP32 }", "did you mean 'TYPE_FP32'?"),
    ("input { |data_type: 99 }", "data_type takes one of"),
    ("max_batch_size: 1 |max_batch_size: 2", "already given on line 2"),
    ("dynamic_batching { } |sequence_batching { }", "combined with dynamic_batching on line 2"),
    ("|ensemble_scheduling { }", "at least one step"),
    ("ensemble_scheduling { |step { } }", "model_name is missing"),
    ('ensemble_scheduling { |step { model_name: "a" } }', "input_map must map one or more"),
    ('backend: "python" |platform: "onnxruntime_onnx"', "belongs to the backend 'onnxruntime'"),
    ("version_policy { |latest { } }", "num_versions is missing"),
    ("version_policy { |specific { versions: 0 } }", "each 1 or more"),
    ("|max_batch_size: -1", "0 or more, not -1"),
    ("|input { data_type: TYPE_FP32 dims: 1 }", "name is missing"),
    ('|input { name: "x" dims: 1 }', "input 'x': data_type is missing"),
    ('|output { name: "y" data_type: TYPE_FP32 }', "dims is missing"),
    ('input { name: "x" data_type: TYPE_FP32 |dims: [2, 0] }', "not 0"),
    (X.replace("dims: [-1]", f"|dims: {[1] * 65}"), "has 65 sizes"),
    (X.replace("}", "|format: FORMAT_NCHW }"), "needs 3 dims, not 1"),
    (X.replace("}", "|reshape { } }"), "needs max_batch_size > 0"),
    ("|" + X.replace("}", "reshape { shape: 4 } }"), "same number of elements"),
    (X + BATCH_INPUT.replace('source_input: "x"', '|source_input: "X"'), "did you mean 'x'?"),
    (X + BATCH_INPUT.replace("data_type: TYPE_INT32", "|data_type: TYPE_INT64"), "not INT64"),
    (X + '|batch_output { target_name: "y" source_input: "x" }', "not a listed output"),
    (X + Y + 'batch_output { |target_name: ["y", "y"] source_input: "x" }', "twice"),
    ("max_batch_size: 4 dynamic_batching { |preferred_batch_size: 5 }", "which is 4"),
    (sequences("oldest { |preferred_batch_size: 0 }"), "from 1 to max_batch_size"),
    ("dynamic_batching { |priority_levels: 2 }", "must be from 1 to 2, not 0"),
    (
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 "
        "|priority_queue_policy { key: 3 } }",
        "from 1 to 2, not 3",
    ),
    (
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 "
        "|preserve_ordering: true }",
        "with 2 priority_levels",
    ),
    (
        "dynamic_batching { preserve_ordering: true "
        "default_queue_policy { default_timeout_microseconds: 1 |timeout_action: DELAY } }",
        "DELAY reorders requests",
    ),
    (sequences("") + "|response_cache { enable: true }", "cannot have a response_cache"),
    ("model_transaction_policy { decoupled: 1 } |response_cache { enable: 1 }", "decoupled"),
    (sequences("direct { |minimum_slot_utilization: 1.5 }"), "from 0 to 1, not 1.5"),
    (control("|kind: CONTROL_SEQUENCE_END"), "exactly one of"),
    (control("|int32_false_true: [0, 1, 2]"), "needs 2 values"),
    (control("kind: CONTROL_SEQUENCE_CORRID |int32_false_true: [0, 1]"), "carries an id"),
    ("|" + control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "not FP32"),
    (sequences(START % "a" + "|" + START % "b"), "already a START control"),
    (sequences(START % "a" + "|" + START % "a"), "'a' already names"),
    ("|" + initial_state("data_type: TYPE_INT32 dims: 2 zero_data: true"), "name is missing"),
    (initial_state('name: "i" |data_type: TYPE_FP32'), "the state's, INT32"),
    (initial_state('name: "i" data_type: TYPE_INT32 |dims: 3'), "fit the state's [2], not [3]"),
    ("|" + initial_state('name: "i" data_type: TYPE_INT32 dims: 2'), "zero_data"),
    ("|" + state_file("absent"), "'absent' is missing; put it in"),
    ("instance_group { kind: KIND_CPU |gpus: 0 }", "KIND_CPU cannot have gpus"),
    ("instance_group { kind: KIND_GPU |gpus: -1 }", "numbered from 0"),
    ("|instance_group { count: 5000 }", "the limit is"),
    ("|instance_group { passive: true }", "every group is passive"),
    (f"{X} max_batch_size: 2 |" + warmup(ZEROS, rows=3), "allows 2"),
    (f"{X} |" + warmup(ZEROS, key="X"), "no data for the input 'x'; is it misspelt as 'X'?"),
    (X + warmup("|data_type: TYPE_INT8 dims: 2"), "is FP32 [-1], but its warm-up data is INT8"),
    (warmup("data_type: TYPE_FP32 |dims: -1"), "needs fixed sizes"),
    ("|" + warmup("data_type: TYPE_FP32 dims: 1"), "give zero_data"),
    (warmup("data_type: TYPE_FP32 |dims: [99999, 99999] zero_data: true"), "past its limit"),
    (warmup('data_type: TYPE_FP32 |input_data_file: "../config.pbtxt"'), "inside warmup/"),
]


@pytest.mark.parametrize(("text", "cause"), MISTAKES)
def test_a_mistake_gives_its_file_line_and_cause(write, text, cause):
    path = write("# A comment.\n" + text.replace("|", "\n\n"))
    with pytest.raises(ConfigError) as caught:
        ModelConfig.from_pbtxt(path)
    assert str(caught.value).startswith(f"{path}:4: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_however_it_was_saved_a_file_reads_the_same(read, encoding, newline):
    assert read(DYNAMIC.replace("\n", newline).encode(encoding)) == read(DYNAMIC)
    with pytest.raises(ConfigError, match=":3: "):
        read(f"# a{newline}{newline}oops: 1".encode(encoding))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no settings"),
        (b"# Only a comment.\n", "holds no settings"),
        (b'\nname: "caf\xe9"', ":2: .*not UTF-8"),
        (b"\x08\x07model\x00\x01", "not a text file"),
        ("name: 'a'".encode("utf-16")[:-1], "UTF-16"),
        pytest.param(b" " * (MAX_FILE_BYTES + 1), "may hold 1,048,576 bytes", id="huge"),
    ],
)
def test_a_file_that_is_no_config_says_why(read, data, cause):
    with pytest.raises(ConfigError, match=cause):
        read(data)


def test_a_folder_stands_for_its_config(write, tmp_path):
    with pytest.raises(ConfigError, match=r"config\.pbtxt: cannot be read \(No such file"):
        ModelConfig.from_pbtxt(tmp_path)
    write("max_batch_size: 3")
    assert ModelConfig.from_pbtxt(str(tmp_path)).max_batch_size == 3


def test_an_initial_state_file_lies_in_its_folder(read, tmp_path):
    (folder := tmp_path / "initial_state").mkdir()
    (folder / "whole").write_bytes(bytes(8))
    (folder / "short").write_bytes(bytes(7))
    (outside := tmp_path / "outside").write_bytes(bytes(8))
    (folder / "link").symlink_to(outside)
    (state,) = read(state_file("whole")).sequence_batching.state
    assert state.initial_state == InitialState([2], (folder / "whole").resolve())
    with pytest.raises(ConfigError, match="holds 7 bytes, but its type and dims need 8"):
        read(state_file("short"))
    for name in "../outside", outside.as_posix(), "link", r"a\0b":
        with pytest.raises(ConfigError, match="inside initial_state/"):
            read(state_file(name))


def test_warm_up_data_carries_the_batch_dimension_where_there_is_one(read):
    (sample,) = read(f"max_batch_size: 4 {X}" + warmup(ZEROS, rows=3)).model_warmup
    np.testing.assert_array_equal(sample.inputs["x"], np.zeros((3, 2), np.float32), strict=True)
    assert sample.count == 1
    (sample,) = read(warmup(ZEROS).replace("inputs", "count: 5 inputs")).model_warmup
    assert (sample.inputs["x"].shape, sample.count) == ((2,), 5)


@pytest.mark.parametrize(
    ("name", "dtype"), [("FP16", "float16"), ("BF16", "bfloat16"), ("INT64", "int64")]
)
def test_random_warm_up_data_is_varied_and_tame(read, name, dtype):
    (sample,) = read(warmup(f"data_type: TYPE_{name} dims: 64 random_data: true")).model_warmup
    array = sample.inputs["x"]
    assert array.dtype.name == dtype
    assert 0 <= array.min() < array.max() <= 1


def test_a_warm_up_file_holds_one_row(read, tmp_path):
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup" / "row").write_bytes(b"\2\0\0\0hi\1\0\0\0!\0\0\0\0")

    def rows(spec):
        text = "max_batch_size: 2 " + warmup(f'{spec} input_data_file: "row"', rows=2)
        return read(text).model_warmup[0].inputs["x"].tolist()

    assert rows("data_type: TYPE_INT16 dims: 2") == [[2, 0]] * 2
    assert rows("data_type: TYPE_STRING dims: 3") == [[b"hi", b"!", b""]] * 2
    (tmp_path / "warmup" / "row").write_bytes(b"hello")
    with pytest.raises(ConfigError, match="ends inside string 1 of 1"):
        rows("data_type: TYPE_STRING dims: 1")


def test_warm_up_leaves_controls_and_state_to_the_scheduler(read):
    entries = " ".join(f'inputs {{ key: "{key}" value {{ {ZEROS} }} }}' for key in "xSh")
    with pytest.warns(UserWarning, match="supplies 'S'.*supplies 'h'"):
        config = read(f"{SEQUENCE} {X} model_warmup {{ batch_size: 1 {entries} }}")
    assert list(config.model_warmup[0].inputs) == ["x"]


def test_damaged_text_is_refused_with_a_line_or_is_valid_protobuf(write):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig as TritonConfig

    rng = random.Random(0)
    for _ in range(400):
        words = re.findall(r"\w+|\s+|.", rng.choice([DYNAMIC, SEQUENCE]))
        words[rng.randrange(len(words))] = rng.choice(["", rng.choice(words)])
        try:
            config, _ = read_config_and_ignored(write(text := "".join(words)))
        except ConfigError as error:
            assert re.search(r"config\.pbtxt:\d+: ", str(error)), text
        else:
            parsed = text_format.Parse(re.sub(r"- +", "-", text), TritonConfig())
            assert config.max_batch_size == parsed.max_batch_size


@pytest.mark.parametrize(
    "steps",
    [
        "{read}; assert 'grpc' not in sys.modules; {client}; {read}",
        "{client}; {read}; {client}",
    ],
    ids=["after", "before"],
)
def test_tritonclient_can_be_imported_in_the_same_process(write, steps):
    script = "import sys; from greenroom_actors.config import ModelConfig; " + steps.format(
        read="assert ModelConfig.from_pbtxt(sys.argv[1]).max_batch_size == 8",
        client="import tritonclient.grpc as t; t.model_config_pb2.ModelConfig().input.add()",
    )
    done = subprocess.run([sys.executable, "-c", script, write(DYNAMIC)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.skipif(
    not PUBLIC.is_dir(),
    reason="the public configs have their own licences, so they are kept outside the repository, "
    "in ../shared/triton/configs",
)
def test_public_configs_load_exactly_where_triton_loads_them():
    table = (PUBLIC / "SOURCES.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\S+\.pbtxt) .*\| (yes|no)[^|]*\|$", table, re.MULTILINE)
    assert {name for name, _ in rows} == {path.name for path in PUBLIC.glob("*.pbtxt")}
    verdicts = []
    for name, _ in rows:
        try:
            read_config_and_ignored(PUBLIC / name)
        except ConfigError as error:
            assert re.search(rf"{re.escape(name)}:\d+: ", str(error))
            verdicts.append((name, "no"))
        else:
            verdicts.append((name, "yes"))
    assert verdicts == rows

"""`engine.load_repository`: folders, versions, backends and failures."""

import asyncio
import codecs
import io
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import json_format, text_format

import greenroom as gr
from greenroom.triton.repository.repository import load_model, model_index, unload_model
from greenroom_actors.config.export import triton_config
from greenroom_actors.config.pbtxt import read_config_and_ignored
from greenroom_actors.config.pbtxt.schema import config_descriptor, message_class
from repository.building import BATCHED, X_TO_Y, chain, each, python, scaling_onnx, write, x, y_of

VERSIONS = {f"m/{n}/model.onnx": scaling_onnx(n) for n in (1, 2, 10)} | {"m/notes/a.txt": ""}
PUBLIC_CONFIGS = Path(__file__).parents[3] / "shared" / "triton" / "configs"


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), saved := io.BytesIO())
    return saved.getvalue()


async def states(engine):
    return [(entry.name, entry.version, entry.state) for entry in await model_index(engine)]


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [1, 2, 10]),
        ("version_policy: { all: {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [2, 1] } }", [1, 2]),
    ],
)
async def test_the_version_policy_chooses_the_folders(engine, load, policy, served):
    await load(VERSIONS | {"m/config.pbtxt": policy})
    assert await states(engine) == [("m", version, "READY") for version in served]
    assert [await y_of(engine["m", version], 1) for version in served] == [[n] for n in served]
    assert engine["m"].version == served[-1]


async def test_a_reload_takes_the_new_version_and_a_broken_one_leaves_it(engine, load, tmp_path):
    repository = await load({"m/1/model.onnx": scaling_onnx(1)})
    write(tmp_path, {"m/2/model.onnx": scaling_onnx(2)})
    await repository.load("m")
    write(tmp_path, {"m/3/model.onnx": "half a download"})
    with pytest.raises(gr.ConfigError, match="ONNX Runtime cannot load"):
        await repository.load("m")
    (entry,) = await repository.index()
    assert (entry.version, entry.state, "3/model.onnx" in entry.reason) == (2, "READY", True)
    assert await y_of(engine["m"], 1) == [2]


@pytest.mark.parametrize(
    ("shape", "config", "max_batch_size", "batches"),
    [
        (("n", 1), None, 32, {3: 1}),
        (("n", 1), 'platform: "onnxruntime_onnx" max_batch_size: 2', 2, {1: 1, 2: 1}),
        (("n", 1), X_TO_Y + "max_batch_size: 2", 2, {1: 3}),
        ((1, 1), None, 0, {1: 3}),
    ],
)
async def test_an_onnx_config_is_completed_only_where_triton_would(
    engine, load, shape, config, max_batch_size, batches
):
    await load(
        {"m/1/model.onnx": scaling_onnx(2, shape)} | ({"m/config.pbtxt": config} if config else {})
    )
    assert await asyncio.gather(*(y_of(engine["m"], n) for n in range(3))) == [[0], [2], [4]]
    assert engine["m"].config.max_batch_size == max_batch_size
    assert engine.stats().models["m"].batch_sizes == batches


async def test_a_warm_up_gains_rows_where_the_model_completes_its_batch_size(load):
    warm = """model_warmup { batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }"""
    source = python("""
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        return config
    def execute(self, requests):
        assert x_of(requests[0]).shape == (1, 3)
        return [answer([[0]])]
    """)
    files = {"a/1/model.onnx": scaling_onnx(2), "b/1/model.py": source}
    assert not (await load(files | {"a/config.pbtxt": warm, "b/config.pbtxt": warm})).errors


async def test_a_parameter_that_is_not_read_is_named(load, caplog):
    keys = "intra_op_thread_count", "execution_mode"
    config = "".join(f'parameters {{ key: "{k}" value {{ string_value: "1" }} }}' for k in keys)
    await load({"m/1/model.onnx": scaling_onnx(2), "m/config.pbtxt": config})
    assert "no effect in greenroom: ['execution_mode']" in caplog.text


async def test_a_model_whose_folder_is_deleted_is_listed_until_it_is_unloaded(
    engine, load, tmp_path
):
    repository = await load({"m/1/model.onnx": scaling_onnx(2)})
    shutil.rmtree(tmp_path / "m")
    assert [entry.state for entry in await repository.index()] == ["READY"]
    await repository.unload("m")
    assert ("m" in engine, await repository.index()) == (False, [])


async def test_an_ensemble_runs_the_versions_that_did_load(engine, load):
    files = VERSIONS | {"m/10/model.onnx": "", "m/config.pbtxt": "version_policy { all {} }"}
    repository = await load(files | {"e/config.pbtxt": chain("m")})
    assert (list(repository.errors), await y_of(engine["e"], 1)) == (["m"], [2])


async def test_the_file_may_be_renamed_or_be_a_folder(engine, load):
    await load(
        {
            "a/1/model.onnx": scaling_onnx(1),
            "a/1/small.onnx": scaling_onnx(2),
            "a/config.pbtxt": 'default_model_filename: "small.onnx"',
            "b/1/model.onnx/model.onnx": scaling_onnx(3),
        }
    )
    assert [await y_of(engine[name], 1) for name in "ab"] == [[2], [3]]


class Difference(torch.nn.Module):
    def forward(self, left, right):
        return left - right, left + right


class FromDict(torch.nn.Module):
    def forward(self, tensors: dict[str, torch.Tensor]):
        return tensors["a"] - tensors["b"], tensors["a"] + tensors["b"]


@pytest.mark.parametrize(
    ("module", "inputs", "outputs"),
    [
        (Difference, ["INPUT__1", "INPUT__0"], ["OUTPUT__1", "OUTPUT__0"]),
        (Difference, ["right", "left"], ["sum__1", "difference__0"]),
        (FromDict, ["b", "a"], ["OUTPUT__1", "OUTPUT__0"]),
    ],
)
async def test_torchscript_follows_tritons_naming(engine, load, module, inputs, outputs):
    config = 'platform: "pytorch_libtorch" max_batch_size: 4\n'
    for kind, names in ("input", inputs), ("output", outputs):
        config += "".join(f'{kind} {{ name: "{n}" data_type: TYPE_FP32 dims: 1 }}\n' for n in names)
    assert not (await load({"m/1/model.pt": scripted(module()), "m/config.pbtxt": config})).errors
    response = await engine["m"].infer({inputs[0]: x(1)["x"], inputs[1]: x(5)["x"]})
    assert [response[name].item() for name in outputs] == [6, 4]


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


async def test_torchscript_takes_and_gives_strings(engine, load):
    config = """input { name: "words" data_type: TYPE_STRING dims: -1 }
    output { name: "OUTPUT__0" data_type: TYPE_STRING dims: -1 }"""
    await load({"m/1/model.pt": scripted(Shout()), "m/config.pbtxt": config})
    response = await engine["m"].infer({"words": np.array(["a", "é"])})
    assert response["OUTPUT__0"].tolist() == [b"a!", "é!".encode()]


BROKEN = {
    "typo": ({"config.pbtxt": "\nmax_batch: 1", "1/model.py": each("x")}, "config.pbtxt:2: "),
    "renamed": ({"config.pbtxt": 'name: "old"', "1/model.py": each("x")}, "names the model 'old'"),
    "notepad": (
        {"config.pbtxt.txt": BATCHED, "1/model.py": each("x")},
        "Rename it to config.pbtxt",
    ),
    "flat": ({"model.onnx": scaling_onnx(1)}, "has no version folder; it holds 'model.onnx'"),
    "padded": ({"01/model.py": each("x")}, "no leading zero"),
    "misnamed": ({"1/resnet.onnx": scaling_onnx(1)}, "it holds 'resnet.onnx'"),
    "plan": ({"config.pbtxt": 'platform: "tensorrt_plan"', "1/model.plan": ""}, "'tensorrt'"),
    "absent": (
        {"config.pbtxt": "version_policy { specific { versions: 4 } }", "1/model.py": each("x")},
        "asks for version 4",
    ),
    "escape": (
        {"config.pbtxt": 'default_model_filename: "../../good/1/model.py"', "1/model.py": ""},
        "must name a file inside the version folder",
    ),
    "pointer": ({"1/model.onnx": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
    "weights": ({"1/model.pt": "not an archive"}, "torch.save is not enough"),
    "syntax": ({"1/model.py": "\nclass :"}, "SyntaxError: invalid syntax (model.py, line 2)"),
    "utf16": ({"1/model.py": each("x").encode("utf-16")}, "Save it as UTF-8"),
    "imports": ({"1/model.py": "import not_installed"}, "No module named 'not_installed'"),
    "exits": ({"1/model.py": "raise SystemExit(3)"}, "raised SystemExit"),
    "classless": ({"1/model.py": ""}, "must define a class TritonPythonModel"),
    "initialize": (
        {"1/model.py": python("execute = 1\ndef initialize(self, args): 1 / 0")},
        "ZeroDivisionError",
    ),
    "needy": ({"config.pbtxt": chain("good", "typo")}, "needs the model 'typo'. "),
    "lost": ({"config.pbtxt": chain("../good")}, "no model named '../good'"),
    "hen": ({"config.pbtxt": chain("egg")}, "contains itself"),
    "egg": ({"config.pbtxt": chain("hen")}, "'egg' -> 'hen' -> 'egg'"),
}


async def test_each_broken_model_is_reported_once_and_the_rest_serve(engine, load, caplog):
    files = {f"{m}/{path}": text for m, (own, _) in BROKEN.items() for path, text in own.items()}
    litter = {".git/HEAD": "", "__MACOSX/a": "", "README.md": "", "config.pbtxt": "a template"}
    repository = await load(files | litter | {"good/1/model.py": each("x + 1")})
    assert await y_of(engine["good"], 1) == [2]
    index = {entry.name: entry for entry in await repository.index()}
    assert index.keys() - {"good"} == repository.errors.keys() == BROKEN.keys()
    for name, (_, cause) in BROKEN.items():
        assert index[name].state == "UNAVAILABLE" and cause in index[name].reason
        assert caplog.text.count(f"Model {name!r} did not load") == 1


async def test_files_as_windows_saves_them_read_the_same(engine, load):
    def windows(text):
        return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()

    files = {
        "m/1/model.py": each("x * 3"),
        "m/config.pbtxt": BATCHED,
        "e/config.pbtxt": chain("m", "m"),
    }
    await load({name: windows(text) for name, text in files.items()})
    assert await y_of(engine["e"], 1) == [9]


async def test_an_ensemble_brings_its_models_and_takes_away_only_its_own(engine, load):
    files = {f"{name}/1/model.onnx": scaling_onnx(2) for name in "abc"}
    await load(
        files | {"ab/config.pbtxt": chain("a", "b"), "bc/config.pbtxt": chain("b", "c")},
        models=["ab"],
    )
    assert await y_of(engine["ab"], 1) == [4]
    assert [name for name, _, state in await states(engine) if state == "READY"] == ["a", "ab", "b"]
    await load_model(engine, "bc")
    await unload_model(engine, "ab", dependents=True)
    assert [name for name, _, state in await states(engine) if state == "READY"] == ["b", "bc", "c"]


async def test_a_name_cannot_leave_the_repository(engine, tmp_path):
    write(tmp_path, {"inside/m/1/model.py": each("x"), "outside/1/model.py": each("x")})
    write(tmp_path, {"inside/1/model.py": each("x"), "inside/.hidden/1/model.py": each("x")})
    repository = await engine.load_repository(tmp_path / "inside", models=[])
    outside = str(tmp_path / "outside")
    for name in "../outside", "..\\outside", outside, "m/../m", "m/", ".", "", ".hidden", "m\0":
        for act in repository.load, repository.unload, lambda name: load_model(engine, name):
            with pytest.raises(gr.Unavailable) as caught:
                await act(name)
            assert caught.value.status_code == 404
    assert not engine.stats().models and not repository.errors


@pytest.mark.parametrize(
    ("path", "models", "cause"),
    [
        ("nowhere", None, "does not exist"),
        ("m/config.pbtxt", None, "is not a folder"),
        ("m", None, "give the folder above it"),
        (".", ["n"], r"has no model named 'n'. Its models are \['m'\]"),
        (".", "m", r"Write models=\['m'\]"),
    ],
)
async def test_what_is_no_repository_is_refused(engine, tmp_path, path, models, cause):
    write(tmp_path, {"m/config.pbtxt": BATCHED})
    with pytest.raises(gr.ConfigError, match=cause):
        await engine.load_repository(tmp_path / path, models=models)


def exported_and_read_again(file, folder):
    config, _ = read_config_and_ignored(file)
    told = triton_config(config, "m")
    message = json_format.ParseDict(told, message_class(config_descriptor())())
    write(folder, {"config.pbtxt": text_format.MessageToString(message)})
    return told, triton_config(read_config_and_ignored(folder)[0], "m")


def test_an_ensembles_config_survives_tritons_json(tmp_path):
    write(tmp_path, {"config.pbtxt": chain("a", "b") + "version_policy { all { } }"})
    told, again = exported_and_read_again(tmp_path, tmp_path / "again")
    assert told == again and told["platform"] == "ensemble" and "dynamic_batching" not in told
    assert told["ensemble_scheduling"]["step"][1] == {
        "model_name": "b",
        "model_version": -1,
        "input_map": {"x": "t1"},
        "output_map": {"y": "y"},
    }


@pytest.mark.skipif(
    not PUBLIC_CONFIGS.is_dir(), reason="the public configs are not in the checkout"
)
def test_public_configs_survive_tritons_json(tmp_path):
    table = (PUBLIC_CONFIGS / "SOURCES.md").read_text().splitlines()
    names = [line.split()[1] for line in table if line.endswith("| yes |")]
    assert len(names) > 20
    for name in names:
        told, again = exported_and_read_again(PUBLIC_CONFIGS / name, tmp_path)
        assert told == again, name

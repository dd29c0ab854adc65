"""Rules for the source that import-linter's contracts cannot state."""

import ast
import re
from collections import Counter
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path
from typing import get_args

import grimp

import greenroom as gr
from greenroom.api import batched
from greenroom.observe import words
from greenroom.observe.tracefile.format import Batching
from greenroom_actors.core.records import DispatchReason, WaitReason

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / "greenroom", *ROOT.glob("*/greenroom_*/")]
TREES = {path: ast.parse(path.read_text()) for each in FOLDERS for path in each.rglob("*.py")}

# `ModelConfig.from_pbtxt`, and the step from host tensors to a GPU's. Both import on first use.
LAZY_IMPORTS = {
    ("greenroom_actors.config.model", "greenroom_actors.config.pbtxt"),
    ("greenroom_runtime.tensors.host", "greenroom_runtime.tensors.gpu"),
}
# Other libraries' names that have no public form.
FOREIGN = {
    "_exit",  # os
    *("_get_running_loop", "_log_destroy_pending"),  # asyncio
    *("_linear_pointwise", "_reorder_linear_weight"),  # oneDNN's operators in PyTorch
    *("_Options", "_devices", "_threads", "_timeout"),  # torch.distributed
}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph(*{folder.name for folder in FOLDERS}, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for importer, imported in LAZY_IMPORTS:
        imports[importer].remove(imported)
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def private_names_of_others(statement):
    """Those that a top-level statement uses, unless it is a class that has them itself."""
    nodes = list(ast.walk(statement))
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = set()
    if isinstance(statement, ast.ClassDef):
        own = {node.attr for node in used if ast.unparse(node.value) in ("self", "cls", "super()")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in used if node.attr[0] == "_" and node.attr[-2:] != "__"}
    return private - own - FOREIGN


def test_no_private_attribute_is_reached_from_outside_its_class():
    reached = {
        (path.name, name)
        for path, tree in TREES.items()
        for statement in tree.body
        for name in private_names_of_others(statement)
    }
    assert len(TREES) > 100 and not reached


def test_no_two_classes_share_a_name():
    statements = [statement for tree in TREES.values() for statement in tree.body]
    names = Counter(each.name for each in statements if isinstance(each, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and name[0] != "_"]


def test_a_folder_of_several_parts_says_how_they_work_together():
    silent = []
    for path in [path for path in TREES if path.name == "__init__.py"]:
        files = [*path.parent.glob("[!_]*.py"), *path.parent.glob("*/__init__.py")]
        parts = {file.relative_to(path.parent).parts[0].removesuffix(".py") for file in files}
        named = set(re.findall(r"[`(](\w+)", ast.get_docstring(TREES[path]) or ""))
        if len(parts) > 2 and len(parts & named) < 2:
            silent.append(path.relative_to(ROOT).as_posix())
    assert silent == []


def test_every_reason_has_its_words():
    assert set(get_args(WaitReason)) == words.WAIT_WORDS.keys()
    assert set(get_args(DispatchReason)) == words.DISPATCH_WORDS.keys()


def test_every_batching_setting_is_typed_saved_and_described():
    # A hidden field only marks where a config came from.
    settings = {field.name for field in fields(gr.DynamicBatching) if field.repr}
    assert settings == batched._Batching.__annotations__.keys()
    assert settings - {"hooks"} == set(Batching.__struct_fields__)
    described = re.findall(r"`(\w+)", (ROOT / "docs/reference/config.md").read_text())
    assert settings - set(described) == set()

"""What is public stays public, so `public-api.txt` may only gain names and optional arguments.

`python tests/greenroom/test_public_api.py` prints the file's new content.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import greenroom as gr
from greenroom.api.engine import SyncRepository
from greenroom.api.handle import Handle
from greenroom.api.sync import Sync
from greenroom.cli import commands as _commands
from greenroom.triton.repository.repository import Repository
from greenroom_actors.core.batch import BatchRequest

RETURNED = BatchRequest, Repository, SyncRepository
NOT_MADE_BY_USERS = gr.Batched, gr.SequenceHandle, Handle, Sync
# For greenroom's own parts, which reach no private attribute. The manual shows none of them.
INTERNAL = {
    *(
        "active",
        "job",
        "request_record",
        "before_unload",
        "define",
        "find_loop",
        "handle",
        "inherited",
        "install",
        "load_override",
        "model_of",
        "on_load",
        "registry",
    ),
    *("reload_inherited", "restart_after_fork", "run", "running", "started", "submit", "successor"),
}


def arguments(function):
    """Names in order, with `=` after those that may be left out."""
    parameters = inspect.signature(function).parameters.values()
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in parameters
    ]
    return re.sub(r"Ellipsis|\bself\b(, )?", "", str(inspect.Signature(bare)))


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("greenroom")]
    for name in sorted({name for base in own for name in vars(base) if name[0] != "_"} - INTERNAL):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property):
            yield f"{cls.__name__}.{name}"
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"{cls.__name__}.{name}{arguments(getattr(cls, name))}"


def surface():
    for name in gr.__all__:
        thing = getattr(gr, name)
        if not inspect.isclass(thing):
            yield name + arguments(thing)
            continue
        made_by_users = inspect.isfunction(thing.__init__) and not issubclass(
            thing, NOT_MADE_BY_USERS
        )
        yield name + (arguments(thing.__init__) if made_by_users else "")
        yield from members(thing)
    for cls in RETURNED:
        yield from members(cls)
    for found in pkgutil.iter_modules(_commands.__path__):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"{_commands.__name__}.{found.name}").add_arguments(parser)
        words = [
            word for action in parser._actions for word in action.option_strings or [action.dest]
        ]
        yield " ".join(["greenroom", found.name.replace("_", "-"), *words])


def test_the_public_names_arguments_and_flags_are_those_listed():
    assert list(surface()) == Path(__file__).with_name("public-api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")

"""Version 1 of the file and of the JSON may gain fields, and may lose or change none.

A file leaves out defaults and a reader skips what it does not know, so a sample that still opens
would not show a renamed field or another default.
"""

from pathlib import Path

import msgspec

from dashboard.scene import FIXTURE, VIEWS, ask, batch_of, saved_app
from greenroom.observe.tracefile import format

# Their keys are data, not fields.
MAPS = {"failed", "refused", "senders", "left_because", "waited", "models", "endings", "rules"}


def promised(name):
    return set(Path(__file__).with_name(name).read_text().splitlines())


def file_fields():
    for name, schema in msgspec.json.schema(format.SavedTrace)["$defs"].items():
        fields = msgspec.structs.fields(getattr(format, name))
        for position, field in enumerate(fields):
            place = f"[{position}]" if schema["type"] == "array" else ""
            default = "" if field.default is msgspec.NODEFAULT else f" = {field.default!r}"
            yield f"{name}{place}.{field.encode_name}{default}"


def paths(value, path):
    if isinstance(value, list):
        return {each for item in value for each in paths(item, f"{path}[]")}
    if isinstance(value, dict) and path.rpartition(".")[2] not in MAPS:
        return {each for key, item in value.items() for each in paths(item, f"{path}.{key}")}
    return {path}


async def api_fields():
    app = saved_app(FIXTURE)
    answers = {view: await ask(app, view) for view in VIEWS}
    answers |= {"request": await ask(app, "request", id="e4"), "batch": await batch_of(app, "e0")}
    return {each for view, answer in answers.items() for each in paths(answer, view)}


def test_the_file_keeps_its_fields_and_their_defaults():
    assert promised("fields-v1.txt") - set(file_fields()) == set()


async def test_the_json_keeps_its_fields():
    assert promised("api-v1.txt") - await api_fields() == set()

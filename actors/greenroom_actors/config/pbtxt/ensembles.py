"""`ensemble_scheduling`."""

from greenroom_actors.config.ensembles import EnsembleStep
from greenroom_actors.config.pbtxt.block import Block, quote


def read_steps(root: Block) -> list[EnsembleStep]:
    scheduling = root.block("ensemble_scheduling")
    if not (blocks := scheduling.blocks("step")):
        field = "ensemble_scheduling" if "ensemble_scheduling" in root.lines else "platform"
        root.refuse("an ensemble needs ensemble_scheduling with at least one step", field)
    return [
        block.make(
            EnsembleStep,
            block.required("model_name"),
            _read_map(block, "input_map"),
            _read_map(block, "output_map"),
            model_version=block.take("model_version") or -1,
        )
        for block in blocks
    ]


def _read_map(step: Block, field: str) -> dict[str, str]:
    entries: dict[str, Block] = {}
    for entry in step.blocks(field):
        if (key := entry.required("key")) in entries:
            entries[key].drop(f"a later entry has the key {quote(key)}")
        entries[key] = entry
    return {key: entry.required("value") for key, entry in entries.items()}

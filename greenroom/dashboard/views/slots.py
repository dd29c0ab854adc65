"""What stateful models hold: sequence slots, KV blocks and cached responses."""

from msgspec.structs import asdict

from greenroom.dashboard.views import Json, label, share
from greenroom.observe.tracefile.format import Generation, ModelEntry, Seating, Sequences
from greenroom.observe.tracefile.snapshot import EngineSnapshot


def slots(snapshot: EngineSnapshot) -> Json:
    view: dict[str, list[Json]] = {"sequences": [], "generation": [], "caches": []}
    for model in snapshot.models:
        totals, name = model.totals, {"name": label(snapshot, model.key)}
        if totals.sequences is not None:
            view["sequences"].append(name | _sequences(snapshot, model, totals.sequences))
        if totals.generation is not None:
            view["generation"].append(name | _generation(model, totals.generation))
        if model.settings.cache:
            view["caches"].append(name | {"hits": totals.cache_hits, "misses": totals.cache_misses})
    return view


def _sequences(snapshot: EngineSnapshot, model: ModelEntry, sequences: Sequences) -> Json:
    seating = model.seating or Seating()
    return asdict(sequences) | {
        "strategy": "oldest" if model.settings.batching else "direct",
        "instances": [instance.index for instance in model.totals.instances],
        "endings": seating.endings,
        "seats": [
            {
                "sequence": seat.sequence,
                "instance": seat.instance,
                "slot": seat.slot,
                "state": seat.state,
                "idle": (snapshot.now_ns - seat.last_reply_ns) / 1e9 if seat.state == "idle" else 0,
            }
            for seat in seating.seats
        ],
    }


def _generation(model: ModelEntry, made: Generation) -> Json:
    return asdict(made) | {
        "slots": model.settings.max_batch_size,
        "pending": model.totals.pending,
        "pools": list(map(asdict, made.pools)),
        "prefix_hit_share": share(made.cached_tokens, made.prompt_tokens),
        "acceptance_share": share(made.accepted_tokens, made.draft_tokens),
    }

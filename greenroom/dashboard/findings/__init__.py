"""What is wrong with a model, and what to do about it. Each rule is a pure function.

`evidence` gathers what is known of a model, and each rule in `failures`, `load` and `scheduling`
reads that. A rule speaks only on enough evidence: a finding that is often wrong is soon ignored.
"""

from collections.abc import Callable

from greenroom.dashboard.findings import failures, load, scheduling
from greenroom.dashboard.findings.evidence import Evidence, Verdict, gather_evidence
from greenroom.dashboard.views import label
from greenroom.observe.tracefile.snapshot import EngineSnapshot

Rule = Callable[[Evidence], Verdict | None]

# The gravest first. With these, requests are failing or soon will be.
GRAVE: dict[Rule, str] = {
    failures.not_ready: "The model is not ready",
    failures.stuck_batch: "A batch has run far longer than usual",
    failures.failing_requests: "The model fails its requests",
    failures.slowed_model: "The model has become much slower",
    load.overload: "More arrives than the model can serve",
    failures.lost_instance: "An instance has been lost",
    failures.crashed_actor: "An actor has crashed",
    scheduling.blocked_loop: "The model blocks the event loop",
}
RULES: dict[Rule, str] = GRAVE | {
    load.urgent_behind_bulk: "Urgent work waits behind bulk work",
    scheduling.starved_instances: "Instances starve while requests wait",
    scheduling.endless_sequences: "Sequences never end",
    scheduling.unequal_shapes: "Unequal shapes split the batches",
    scheduling.useless_delay: "The delay buys nothing",
    scheduling.small_kv_cache: "Generations are pre-empted and computed again",
    scheduling.wasted_padding: "Much of the work is padding",
}
TITLES = {rule.__name__: title for rule, title in RULES.items()}


class Finding(Verdict, frozen=True, kw_only=True):
    rule: str
    title: str
    grave: bool
    model: str


def findings(snapshot: EngineSnapshot) -> list[Finding]:
    """The gravest kind first."""
    evidence = list(gather_evidence(snapshot))
    return [
        Finding(
            verdict.evidence,
            verdict.remedy,
            verdict.instances,
            rule=rule.__name__,
            title=title,
            grave=rule in GRAVE,
            model=label(snapshot, seen.model.key),
        )
        for rule, title in RULES.items()
        for seen in evidence
        if (verdict := rule(seen)) is not None
    ]

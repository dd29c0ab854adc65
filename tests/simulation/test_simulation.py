import pytest

from greenroom_actors.endpoint.requests import RequestTable
from greenroom_actors.instance.actor import Instance
from greenroom_actors.schedulers.sequence.scheduler import SequenceScheduler
from simulation.world import simulate, simulate_a_fault


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_the_invariants_hold(first):
    for seed in range(first, first + 100):
        simulate(seed)


@pytest.mark.parametrize("first", range(0, 200, 100))
def test_they_hold_when_any_one_call_inside_the_actors_raises(first):
    faults = [simulate_a_fault(seed) for seed in range(first, first + 100)]
    assert all(fault.raised for fault in faults)


def test_a_seed_replays_exactly():
    for seed in range(20):
        assert simulate(seed) == simulate(seed) != simulate(seed + 1)


def reversed_results(original):
    return lambda table, requests, results, ok: original(table, requests, results[::-1], ok)


def nothing(original):
    return lambda *arguments: None


@pytest.mark.parametrize(
    ("owner", "method", "fault", "run"),
    [
        (RequestTable, "finish", reversed_results, simulate),
        (Instance, "after_messages", nothing, simulate),
        (Instance, "restart", nothing, simulate_a_fault),
        (SequenceScheduler, "restart", nothing, simulate_a_fault),
    ],
)
def test_the_simulation_notices_a_planted_fault(owner, method, fault, run, monkeypatch):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    with pytest.raises(AssertionError):
        for seed in range(200):
            run(seed)

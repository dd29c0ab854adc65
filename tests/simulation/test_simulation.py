import pytest

from greenroom_actors.endpoint.actor import Endpoint
from greenroom_actors.schedulers.sequence.roster import Roster
from simulation.world import simulate


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_the_invariants_hold(first):
    for seed in range(first, first + 100):
        simulate(seed)


def test_an_instance_may_crash_while_its_siblings_still_load():
    assert simulate(1557356173)


def test_a_seed_replays_exactly():
    for seed in range(20):
        assert simulate(seed) == simulate(seed) != simulate(seed + 1)


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (Roster, "release", lambda original: lambda *arguments: None),
        (
            Endpoint,
            "finish",
            lambda original: lambda s, r, a, clean: original(s, r, a[::-1], clean),
        ),
    ],
)
def test_the_simulation_notices_a_planted_fault(owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    with pytest.raises(AssertionError):
        for seed in range(40):
            simulate(seed)

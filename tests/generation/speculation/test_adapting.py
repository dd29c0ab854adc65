"""How much is drafted: the planner on a simulated machine, and drafts' share of a step."""

import random
from types import SimpleNamespace

import pytest

import greenroom as gr
from generation.scripted import Bytes, greedy
from greenroom_actors.core.records import Progress
from greenroom_actors.schedulers.generation.limits import plan_limits
from greenroom_actors.schedulers.generation.policy import GenerationPolicy
from greenroom_actors.schedulers.generation.processor import GenerationInput, GenerationValidator
from greenroom_actors.schedulers.generation.spec import ModelSpec
from greenroom_actors.schedulers.generation.speculation.drafting import DraftState, Speculation
from greenroom_actors.schedulers.generation.speculation.planner import Planner
from greenroom_actors.schedulers.generation.speculation.policy import choose_nodes
from greenroom_actors.schedulers.generation.speculation.tree import ROOT, Tree
from greenroom_actors.schedulers.generation.step import GenerationEntry

SPEC = ModelSpec(vocab_size=256, max_positions=512, windows=(None,), token_bytes=8)
REACH = 8


def limits(blocks=64, budget=512, **cache):
    cache = gr.KVCache(max_tokens=4 * blocks, tokens_per_block=4, **cache)
    return plan_limits(
        SPEC, cache, max_batch_size=64, max_num_tokens=budget, max_seq_len=None, max_beam_width=1
    )


def cpu(tokens):
    """Reading the weights takes as long as computing four tokens."""
    return 0.02 * (1 + (tokens / 4) ** 3) ** (1 / 3)


def gpu(tokens):
    return 0.02 * (1 + tokens / 400)


class Machine:
    """Each draft is right by one chance. A step takes up to 30% too long, or now and then 4x."""

    def __init__(self, cost, drafting, guess=None):
        self.cost, self.drafting = cost, drafting
        self.planner, self.random = Planner(limits(), {int: guess}), random.Random(0)

    def speed_up(self, requests, chance, steps=400, prompt=0, gives_drafts=True):
        """With a `prompt`, the proposer must read all that the target has before it drafts."""
        states = [
            SimpleNamespace(
                drafting=DraftState(Speculation()),
                prompt=[0],
                num_tokens=1,
                max_length=999,
                short_rope_length=None,
            )
            for _ in range(requests)
        ]
        all_scheduled = [SimpleNamespace(state=s, stop=0, decodes=True) for s in states]
        walks = [SimpleNamespace(scheduled=scheduled, path=[]) for scheduled in all_scheduled]
        reading = self.cost(requests * prompt) if prompt else 0
        made, spent, unread = 0, reading, [prompt] * requests
        if prompt:
            self.planner.begin(requests * prompt, reading, walks)
        for _ in range(steps):
            noise = self.random.uniform(1, 1.3) * (4 if self.random.random() < 0.03 else 1)
            tokens = requests + sum(len(state.drafting.chosen) for state in states)
            made += sum(self.accept(state.drafting, chance) for state in states)
            self.planner.begin(tokens, self.cost(tokens) * noise, walks)
            free = not self.drafting
            depths = self.planner.depths(int, walks, [REACH] * requests, unread, free=free)
            rows = sum(map(bool, depths))
            behind = sum(count for count, depth in zip(unread, depths) if depth)
            first = self.cost(rows + behind) - self.cost(rows)
            drafting = gives_drafts * self.drafting * (first + max(depths) * self.cost(rows))
            unread = [(count + 1) * bool(prompt and not d) for count, d in zip(unread, depths)]
            trees = [Tree.chain([1] * d) if d and gives_drafts else None for d in depths]
            self.planner.take(int, walks, depths, trees, drafting * noise, free=free)
            self.planner.choose()
            spent += self.cost(tokens) + drafting
        return (reading + made / requests * self.cost(requests)) / spent

    def accept(self, drafting, chance):
        node = ROOT
        while drafting.tree is not None:
            right = self.random.random() < chance
            drafting.acceptance.observe(drafting.tree, node, int(right))
            if not right or node + 1 not in drafting.chosen:
                break
            node += 1
        return node + 2

    def best(self, requests, chance):
        """The speed-up of the best fixed depth, for one who knew it all."""
        return max(
            sum(chance**n for n in range(depth + 1))
            / (self.cost(requests * (1 + depth)) / self.cost(requests) + depth * self.drafting)
            for depth in range(REACH + 1)
        )


@pytest.mark.parametrize("cost", [cpu, gpu])
@pytest.mark.parametrize("drafting", [0, 0.05, 0.6], ids=["lookup", "heads", "a second model"])
@pytest.mark.parametrize(("requests", "chance"), [(1, 0.03), (1, 0.5), (1, 0.93), (8, 0.5)])
def test_it_nears_the_best_depth_and_never_loses_a_twentieth(cost, drafting, requests, chance):
    machine = Machine(cost, drafting)
    speed_up = machine.speed_up(requests, chance)
    assert speed_up > max(0.95, 0.9 * machine.best(requests, chance))


def test_it_follows_changes_in_load_and_in_acceptance():
    machine = Machine(cpu, 0.05)
    for requests, chance in (1, 0.9), (8, 0.6), (1, 0.02), (1, 0.9):
        speed_up = machine.speed_up(requests, chance)
        assert speed_up > max(0.95, 0.9 * machine.best(requests, chance))


@pytest.mark.parametrize(
    ("requests", "prompt", "steps"), [(1, 2000, 30), (32, 40, 30), (8, 99, 400)]
)
def test_a_draft_model_reads_no_prompt_that_its_drafts_would_not_repay(requests, prompt, steps):
    assert Machine(cpu, 0.35, guess=0.3).speed_up(requests, 0.7, steps, prompt) > 0.97


def test_a_draft_model_reads_a_prompt_only_where_outputs_are_long_enough():
    speed_ups = []
    for length, steps in (3, 3), (400, 200):
        machine = Machine(cpu, 0.2, guess=0.3)
        machine.speed_up(1, 0.85)
        machine.planner.ended(length, cut_short=False)
        speed_ups.append(machine.speed_up(1, 0.85, steps, prompt=400))
    assert speed_ups[0] == pytest.approx(1)
    assert speed_ups[1] > 1.4


def test_a_warm_up_or_a_prefill_does_not_make_outputs_seem_short():
    fresh, warmed = Machine(cpu, 0.2, guess=0.2), Machine(cpu, 0.2, guess=0.2)
    warmed.planner.ended(1, cut_short=True)
    assert warmed.speed_up(1, 0.85, 20, prompt=40) == fresh.speed_up(1, 0.85, 20, prompt=40) > 1.2


def test_a_request_too_long_for_a_draft_model_does_not_make_it_seem_cheap():
    machine = Machine(cpu, 0.6, guess=0.6)
    machine.speed_up(1, 0.3, 100)
    machine.speed_up(1, 0.3, 100, gives_drafts=False)
    assert machine.speed_up(1, 0.3, 100) > 0.95


def test_one_requests_drafts_are_fewer_where_they_would_hold_up_requests_with_none():
    costs = SimpleNamespace(seconds=lambda tokens: 18 + tokens)
    chain = [0.9**depth for depth in range(1, 18)]
    (alone,), (beside_three,) = (choose_nodes([chain], costs, load, 0) for load in (1, 4))
    assert (alone, beside_three) == ([*range(13)], [0, 1, 2, 3])
    assert choose_nodes([[0.5, 0.1, 0.5, 0]], costs, 1, 0) == [[0, 2, 1]]
    assert [choose_nodes([[0.2]] * load, costs, load, 0)[0] for load in (1, 4)] == [[0], []]


class Joiner:
    def __init__(self, policy, prompt, tree=None, new=20):
        validator = GenerationValidator(SPEC, policy.cache.limits, Bytes())
        state = validator.make_state(GenerationInput(prompt, greedy(new)))
        if tree is not None:
            state.drafting = DraftState(Speculation(), None, tree, range(len(tree)))
        self.payload = GenerationEntry(0, state, Progress(0, len(prompt)), streams=False)
        self.number, self.level, self.queued_ns = len(policy), 1, 0
        policy.add(self)

    @property
    def drafts(self):
        return self.payload.scheduled.drafts


def test_drafts_get_only_the_budget_that_is_left_over():
    policy = GenerationPolicy(limits(budget=12))
    first, second = Joiner(policy, [1, 2], Tree.chain([5] * 9)), Joiner(policy, [3] * 7)
    assert policy.decide(0).rows == 12
    assert (first.drafts, second.payload.scheduled.stop) == (3, 7)


def test_drafts_take_no_ones_blocks_and_give_back_those_that_were_rejected():
    policy = GenerationPolicy(limits(blocks=6))
    first, second = Joiner(policy, [1, 2], Tree.chain([5] * 18)), Joiner(policy, [3] * 7, new=9)
    policy.take(policy.decide(0))
    (pool,) = policy.cache.pools
    assert (first.drafts, second.payload.scheduled.stop, pool.available, policy.preemptions) == (
        14,
        7,
        0,
        0,
    )
    for token in 5, 5, 5, 9:
        first.payload.state.beams[0].add(token, None, None)
    policy.commit(first, None, accepted=3)
    assert (first.payload.allocation.computed, pool.available) == (5, 2)


@pytest.mark.parametrize(("new", "windows", "drafts"), [(4, (), 3), (1, (), 0), (20, (6,), 5)])
def test_no_draft_goes_past_the_length_limit_or_out_of_its_roots_window(new, windows, drafts):
    policy = GenerationPolicy(limits(attention_windows=windows))
    request = Joiner(policy, [1, 2], Tree.chain([5] * 9), new)
    policy.decide(0)
    assert request.drafts == drafts

"""The generation policy: who is in the next step, under one budget of tokens."""

from bisect import insort
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from greenroom_actors.batcher.queue import RequestQueue
from greenroom_actors.core.policy import Dispatch, Wait
from greenroom_actors.core.records import WaitReason
from greenroom_actors.core.request import Request
from greenroom_actors.schedulers.generation.kv_cache.manager import KVCacheManager
from greenroom_actors.schedulers.generation.limits import Limits
from greenroom_actors.schedulers.generation.speculation.tree import MAX_CHECKED, ScheduledDrafts
from greenroom_actors.schedulers.generation.step import (
    GenerationEntry,
    GenerationStatus,
    ScheduledTokens,
    depth_limit,
)

MAX_SCORED_TOKENS = 256
"""The most prompt tokens that a step scores, since each takes a whole row of logits."""


class GenerationPolicy:
    """By priority, and within one: those that decode, those still in their prompt, then new ones.

    When blocks run out, the last in that order gives its own up, and later computes them again. So
    the first always advances, since admission refuses a request that would not fit alone.

    `decide` takes the blocks for the step that it returns, so `take` must follow.
    """

    def __init__(self, limits: Limits, aging_ns: int = 0) -> None:
        self.cache = KVCacheManager(limits)
        self.queue = RequestQueue(aging_ns)
        self.running: dict[Request, GenerationEntry] = {}
        self.preempted: list[Request] = []  # Best first.
        self.blocked: WaitReason | None = None  # Why the last step left some in the queue.
        self.holds: list[tuple[Request, WaitReason | None]] = []  # For the actor to record.
        self.preemptions = 0
        self._limits = limits
        self._aging_ns = aging_ns
        self._budget = self._score_budget = 0

    def __len__(self) -> int:
        return self.queue.count + len(self.preempted) + len(self._between_steps())

    def __iter__(self) -> Iterator[Request]:
        return chain(self._between_steps(), self.preempted, self.queue)

    def decide(self, now_ns: int) -> Dispatch | Wait:
        self._budget, self.blocked = self._limits.max_num_tokens, None
        self._score_budget = MAX_SCORED_TOKENS
        step: list[Request] = []
        ahead = deque(sorted(self.running, key=self._place))
        while request := self._next(ahead, now_ns):
            if self._plan(request, ahead):
                step.append(request)
        if not step:
            return Wait("slow_reader")
        for request in step:
            self._add_drafts(self.running[request])
        for request in step if self._limits.runs_ahead else ():
            self._add_next_slot(self.running[request])
        tokens = sum(request.payload.scheduled.tokens for request in step)
        return Dispatch(step, tokens, "token_budget" if self._budget <= 0 else "next_step")

    def take(self, dispatch: Dispatch) -> None:
        for request in dispatch.requests:
            self.running[request].status = GenerationStatus.IN_STEP

    def commit(self, request: Request, parents: Sequence[int] | None, accepted: int = 0) -> None:
        """The request's part of the step has run, and so many of its drafts were right."""
        if (generation := self.running.get(request)) is None:
            self.add(request)  # The step was planned by a policy that a crash has replaced.
        else:
            generation.status, scheduled = GenerationStatus.RUNNING, generation.scheduled
            assert scheduled is not None
            self.cache.commit(scheduled.allocation, scheduled.stop + accepted, parents)
            if generation.state.outgrew_rope and not generation.state.finished:
                self._preempt(request)

    def release(self, request: Request) -> None:
        """The request has ended, and is in no step."""
        if (generation := self.running.get(request)) is not None:
            generation.status = GenerationStatus.RUNNING
        self.remove(request)

    def pause(self, request: Request, paused: bool) -> None:
        generation: GenerationEntry = request.payload
        generation.paused = paused
        preempted = generation.status is GenerationStatus.PREEMPTED
        self._hold(request, "slow_reader" if paused else "preempted" if preempted else None)

    def forget_cache(self) -> None:
        """The contents of every block are lost, and the step that is running will fail."""
        for request in self._between_steps():
            self._preempt(request)
        self.running.clear()
        self.cache = KVCacheManager(self._limits)

    def _between_steps(self) -> list[Request]:
        running = self.running.items()
        return [request for request, entry in running if entry.status is GenerationStatus.RUNNING]

    def add(self, request: Request) -> None:
        generation: GenerationEntry = request.payload
        generation.allocation = generation.scheduled = None
        if generation.progress.steps:
            generation.status = GenerationStatus.PREEMPTED
            insort(self.preempted, request, key=_rank)
        else:
            generation.status = GenerationStatus.WAITING
            self.queue.add(request)

    def remove(self, request: Request) -> bool:
        if (generation := self.running.get(request)) is not None:
            if generation.status is GenerationStatus.IN_STEP:
                return False  # The model is writing to its blocks. They come back after the step.
            del self.running[request]
            assert generation.allocation is not None
            self.cache.close(generation.allocation)
            generation.allocation = generation.scheduled = None
            return True
        if request in self.preempted:
            self.preempted.remove(request)
            return True
        return self.queue.remove(request)

    def _place(self, request: Request) -> tuple[bool, int, bool, int]:
        generation = self.running[request]
        assert generation.allocation is not None
        prefills = generation.state.num_tokens - generation.allocation.computed > 1
        return generation.paused, generation.level, prefills, request.number

    def _next(self, ahead: deque[Request], now_ns: int) -> Request | None:
        """The best request that has had no turn in this step, which may be one that joins now."""
        runnable = bool(ahead) and not self.running[ahead[0]].paused
        if not self.blocked and (waiting := self._first_waiting(now_ns)):
            request, level = waiting
            if not runnable or level < self.running[ahead[0]].level:
                self.blocked = self._join(request, level, ahead)
                return self._next(ahead, now_ns) if self.blocked else request
        return ahead.popleft() if runnable else None

    def _first_waiting(self, now_ns: int) -> tuple[Request, int] | None:
        resumable = next((r for r in self.preempted if not r.payload.paused), None)
        if (new := next(iter(self.queue), None)) is not None:
            aged = (now_ns - new.queued_ns) // self._aging_ns if self._aging_ns else 0
            level = max(new.level - aged, min(new.level, 1))
            if resumable is None or level < resumable.payload.level:
                return new, level
        return None if resumable is None else (resumable, resumable.payload.level)

    def _join(self, request: Request, level: int, ahead: deque[Request]) -> WaitReason | None:
        """Give a waiting request a place among the running, or say why not."""
        generation: GenerationEntry = request.payload
        state = generation.state
        full = len(self.running) >= self._limits.max_batch_size
        if self._budget < state.width:
            return "no_free_slot" if full else "token_budget"
        if full and not self._displace(request, ahead):
            return "no_free_slot"
        state.update_rope()
        while (allocation := self.cache.open(state, prefilled=state.arrival is not None)) is None:
            if not self._displace(request, ahead):
                return "kv_blocks"
        self.remove(request)
        generation.allocation, generation.level = allocation, level
        generation.status, self.running[request] = GenerationStatus.RUNNING, generation
        if not (generation.progress.steps or allocation.arriving):
            generation.progress.cached_tokens = (
                allocation.computed + allocation.encoded * state.source_length
            )
        return None

    def _displace(self, request: Request, ahead: deque[Request]) -> bool:
        if ahead and ((last := self.running[ahead[-1]]).paused or last.level > request.level):
            self._preempt(ahead.pop())
            return True
        return False

    def _plan(self, request: Request, ahead: deque[Request]) -> bool:
        """Give a running request its tokens for this step. Says whether it got any."""
        generation = self.running[request]
        state, allocation = generation.state, generation.allocation
        assert allocation is not None
        start, stop, width = allocation.computed, state.num_tokens, state.width
        if width > 1 and start < len(state.prompt):  # The beams of a resumed request share this.
            stop, width = len(state.prompt), 1
        if len(unscored := state.unscored) > self._score_budget:
            stop = unscored.start + self._score_budget
        if (wanted := min(stop - start, self._budget // width)) <= 0:
            self._hold(request, "token_budget")
            return False
        while not (granted := self.cache.grow(allocation, wanted, width)):
            self.blocked = "kv_blocks"
            if not ahead:
                self._preempt(request)
                return False
            self._preempt(ahead.pop())
        stop = start + granted
        samples, scored = stop == state.num_tokens, len(unscored[: max(stop - unscored.start, 0)])
        self._score_budget -= scored
        generation.scheduled = ScheduledTokens(
            allocation, start, stop, width, samples, not allocation.encoded, scored=scored
        )
        # An encoder cannot run in chunks, so it may overdraw the budget.
        self._budget -= granted * width + (0 if allocation.encoded else state.source_length)
        self._hold(request, None)
        return True

    def _add_drafts(self, generation: GenerationEntry) -> None:
        """Drafts get only the tokens and blocks that are left over, so they hold no one up."""
        drafting, scheduled = generation.state.drafting, generation.scheduled
        assert scheduled is not None
        if drafting is None or (tree := drafting.tree) is None or not scheduled.decodes:
            return
        limit = depth_limit(generation.state, self._limits)
        wanted = drafting.chosen[: min(max(self._budget, 0), MAX_CHECKED)]
        if not (nodes := [node for node in wanted if tree.depths[node] <= limit]):
            return
        known = scheduled.stop - scheduled.start
        if granted := self.cache.grow(scheduled.allocation, known + len(nodes), 1) - known:
            generation.scheduled = replace(
                scheduled, checked=ScheduledDrafts(tree, nodes[:granted])
            )
            self._budget -= granted

    def _add_next_slot(self, generation: GenerationEntry) -> None:
        """Only if a block is left over, and the request may go on to need it."""
        scheduled, state = generation.scheduled, generation.state
        assert scheduled is not None
        plain = state.drafting is None and scheduled.allocation.indirection is None
        if plain and scheduled.decodes and depth_limit(state, self._limits) > 0:
            self.cache.grow(scheduled.allocation, scheduled.stop - scheduled.start + 1, 1)

    def _preempt(self, request: Request) -> None:
        generation = self.running[request]
        self.remove(request)
        generation.status = GenerationStatus.PREEMPTED
        insort(self.preempted, request, key=_rank)
        generation.progress.preemptions += 1
        self.preemptions += 1
        self.pause(request, generation.paused)

    def _hold(self, request: Request, reason: WaitReason | None) -> None:
        generation: GenerationEntry = request.payload
        if generation.wait_reason != reason:
            generation.wait_reason = reason
            self.holds.append((request, reason))


def _rank(request: Request) -> tuple[int, int]:
    return request.payload.level, request.number

"""A seeded run of arrivals, cancellations, crashes, reloads and shutdown, on virtual time.

It checks the first four invariants, and that each request's waterfall adds up. The same seed
always gives the same run.
"""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

import greenroom as gr
import probes
from simulation.faults import Planted, on_virtual_time, with_one_fault
from simulation.waterfalls import check_waterfalls

POISON, HANG = -1, -2  # In the second column of a row; the first is the request's own number.
TENSORS = {"inputs": [gr.Input("x", "INT64", [2])], "outputs": [gr.Output("y", "INT64", [2])]}
STEPS = [gr.EnsembleStep("m", {"x": "x"}, {"y": "y"})]
ENSEMBLE = gr.ModelConfig(max_batch_size=4, ensemble_scheduling=STEPS, **TENSORS)
STATE = gr.State("before", "after", "INT64", [1])


def simulate(seed, fault=None):
    """Gives the run's history. Raises AssertionError, naming the seed, if an invariant breaks."""
    try:
        return on_virtual_time(World(seed, fault).run())
    except BaseException as error:
        error.add_note(f"Replay it with: python tests/simulation/soak.py --seed {seed}")
        raise


def simulate_a_fault(seed):
    """The same run, but one call inside the actors raises."""
    return with_one_fault(lambda fault: simulate(seed, fault), seed)


class Model(gr.Model):
    """Echoes each row, and sums a sequence's rows in each place where state can be kept."""

    def __init__(self, world, load_fails=False):
        self.world, self.load_fails = world, load_fails

    async def load(self, instance):
        await asyncio.sleep(self.world.dice.choice([0, 0.003, 0.02]))
        if self.load_fails:
            raise OSError("no weights")
        self.config, self.owners, self.busy = instance.config, {}, False
        self.world.loaded += 1

    async def unload(self):
        self.world.loaded -= 1

    async def execute(self, batch):
        world, x = self.world, batch["x"]
        world.expect(not self.busy, "an instance ran two batches at once")
        world.expect(batch.size <= self.config.max_batch_size, "a batch was too large")
        world.history.append((world.now(), batch.instance, batch.reason, x[:, 0].tolist()))
        world.runs.update(x[:, 0].tolist())
        for position, step in enumerate(batch.requests):
            if step is not None and step.sequence_id is not None:
                self._check_slot(position, step)
        self.busy = True
        try:
            await asyncio.sleep(1e6 if HANG in x[:, 1] else world.dice.choice([0, 0.001, 0.006]))
        finally:
            self.busy = False
        if POISON in x[:, 1]:
            raise ValueError("poison")
        if not self.config.sequence_batching:
            return {"y": x}
        sums = []
        for step in batch.requests:
            if step is not None:
                step.state["sum"] = step.state.get("sum", 0) + int(x[step.rows, 0].sum())
                world.expect("before" not in batch or self._agrees(batch, step), "states differ")
            sums.append([step.state["sum"] if step else 0])
        written = {"after": batch["before"] + x[:, :1]} if "before" in batch else {}
        return {"y": np.array(sums)} | written

    def release(self, sequence_id, why):
        world = self.world
        # A crash may leave it unknown whether a step reached the model.
        unsure = world.crashed and world.releases[sequence_id] < world.lives.get(sequence_id, 1)
        world.expect(sequence_id in world.open or unsure, f"{sequence_id} was released twice")
        world.open.discard(sequence_id)
        world.releases[sequence_id] += 1
        self.owners = {slot: owner for slot, owner in self.owners.items() if owner != sequence_id}
        world.history.append((world.now(), why, str(sequence_id).startswith("s") and sequence_id))

    def _agrees(self, batch, step):
        return all(batch["before"][step.rows, 0] + batch["x"][step.rows, 0] == step.state["sum"])

    def _check_slot(self, position, step):
        world, sequence_id = self.world, step.sequence_id
        # After a crash, a hook may wait behind a hung batch, and run on the abandoned copy.
        late = world.crashed and HANG in world.faults and world.lives[sequence_id] > 1
        is_open = step.start or sequence_id in world.open or late
        world.expect(is_open, f"{sequence_id} ran after its release")
        world.open.add(sequence_id)
        if self.config.sequence_batching.direct:
            # A slot's last owner may have moved to another load, but only with implicit state.
            owner = self.owners.get(position, sequence_id)
            free = owner == sequence_id or world.moves
            world.expect(free, f"slot {position} had two owners")
            self.owners[position] = sequence_id


class Streaming(Model):
    async def execute(self, batch):
        whole = await super().execute(batch)
        for _ in range(4):
            yield whole


class World:
    def __init__(self, seed, fault=None):
        self.dice = dice = random.Random(seed)
        self.kind = dice.choice(["dynamic", "dynamic", "streaming", "oldest", "direct"])
        self.fault = fault
        self.history, self.broken, self.runs = [], [], Counter()
        self.open, self.lives, self.releases = set(), Counter(), Counter()
        self.loaded, self.numbers = 0, iter(range(1, 10**6))
        self.crashes, self.closing, self.moves, self.upset = 0, False, False, False
        self.faults = dice.choice([[0], [0] * 12 + [POISON], [0] * 25 + [POISON, HANG]])
        self.config = self._config()
        self.in_ensemble = not self.config.sequence_batching and dice.random() < 0.25

    @property
    def crashed(self):
        return bool(self.crashes or (self.fault and self.fault.raised))

    def now(self):
        return round(asyncio.get_running_loop().time() * 1e6)

    def expect(self, condition, problem):
        if not condition:  # Raising here would only fail a batch.
            self.broken.append(problem)

    async def run(self):
        dice, tasks_before = self.dice, asyncio.all_tasks()
        self.engine = engine = gr.Engine(resources={"memory": 2})
        await engine.start()
        self.front = self.model = await engine.load("m", self._model(), self.config)
        if self.in_ensemble:
            self.front = await engine.load("front", ENSEMBLE)
        endpoints = {probes.endpoint(self.model), probes.endpoint(self.front)}
        armed = self.fault.armed if self.fault else nullcontext
        with armed():
            tasks = await self._traffic()
        check_waterfalls(engine, live=True, exact=not self.crashed)
        if self.fault or dice.random() < 0.5:
            with armed():
                await self._all_end(tasks)
                await asyncio.sleep(1)
            await asyncio.sleep(1)
            self._check_at_rest()
            await self._check_that_it_works()
        self.closing = True
        with armed(), suppress(Planted):
            await engine.aclose(grace=dice.choice([0, 0.005, 5]))
        await engine.aclose()
        await self._all_end(tasks)
        await asyncio.sleep(6)
        cached = check_waterfalls(engine, live=False, exact=not self.crashed)
        admitted = [record for record in probes.trace(engine) if hasattr(record, "reply")]
        assert all(request.reply is request.payload is None for request in admitted)
        counters = [endpoint.recorder.counters for endpoint in endpoints]
        assert cached <= sum(c.cache_hits for c in counters) or self.crashed
        counted = sum(c.succeeded + c.cancelled + c.failed.total() for c in counters)
        assert counted == len(admitted) or (self.fault and self.fault.raised)
        for table in [endpoint.requests for endpoint in endpoints]:
            assert (table.live, table.live_bytes) == (set(), 0)
            assert not any(table.has_id(request.id) for request in admitted)
        assert asyncio.all_tasks() == tasks_before and not engine.registry.supervisor.actors
        assert not self.broken, self.broken
        self._check_loaded(0)
        self._check_released()
        if not self.config.isolate_failures and not self.config.response_cache:
            assert all(count <= 3 for number, count in self.runs.items() if number)
        return self.history

    async def _traffic(self):
        dice, callers, admins = self.dice, [], []
        client = self._sequence if self.config.sequence_batching else self._request
        for _ in range(dice.randrange(20, 90)):
            await asyncio.sleep(dice.choice([0, 0, 0, 0.0005, 0.002, 0.01]))
            if (roll := dice.random()) < 0.8:
                callers.append(asyncio.create_task(client()))
            elif roll < 0.92 and callers:
                dice.choice(callers[-8:]).cancel()
            elif roll < 0.98:
                admins.append(asyncio.create_task(self._change()))
            elif self.crashes < 4 and not self.fault:
                self._crash()
        return callers + admins

    async def _all_end(self, tasks):
        if tasks:
            _, waiting = await asyncio.wait(tasks, timeout=600)
            assert not waiting, "a call never ended"
        for task in tasks:
            if not task.cancelled():
                with suppress(Planted):  # It was raised in that caller's own call.
                    task.result()

    def _check_loaded(self, copies):
        hook_lost = bool(self.fault and self.fault.in_hook)
        self.upset |= hook_lost
        assert copies <= self.loaded <= copies + hook_lost, (self.loaded, copies)

    def _check_released(self):
        """A copy that is lost, or stopped while it reloads, cannot be told. Gives the crashes."""
        crashes = [record for record in probes.trace(self.engine) if hasattr(record, "restarted")]
        self.upset |= any(crash.actor.split("/")[-1].startswith("instance") for crash in crashes)
        assert not self.open or self.upset, f"{self.open} were never released"
        return crashes

    def _check_at_rest(self):
        stats = self.engine.stats()
        for model in stats.models.values():
            assert (model.pending, model.running, model.pending_bytes) == (0, 0, 0)
        model = stats.models["m"]
        assert len(probes.endpoint(self.model).schedulers) == 1
        assert {instance.state for instance in model.instances} == {"idle"}
        self._check_loaded(len(model.instances))
        assert len(probes.actors(self.model, "Instance")) == len(model.instances)
        assert not probes.permits_held(self.engine)
        crashes = self._check_released()
        assert all(crash.error.startswith("Planted") for crash in crashes), crashes
        assert not self.fault or len(crashes) <= 1, crashes
        if sequences := model.sequences:
            assert (sequences.live, sequences.backlog, sequences.slots_in_use) == (0, 0, 0)
        elif cache := probes.cache(self.model):
            assert not cache.flights and not cache.members

    async def _check_that_it_works(self):
        """On every instance at once."""

        async def call():
            inputs = {"x": np.array([[number := next(self.numbers), 0]])}
            if self.config.sequence_batching:
                async with self.model.sequence() as sequence:
                    assert (await sequence.infer(inputs, end=True))["y"].item() == number
            elif self.kind == "streaming":
                async with self.front.stream(inputs) as stream:
                    assert [response["y"][0, 0] async for response in stream] == [number] * 4
            else:
                assert (await self.front.infer(inputs))["y"][0, 0] == number

        async with asyncio.timeout(5):
            outcomes = await asyncio.gather(*(call() for _ in range(3)), return_exceptions=True)
        # The config's own limits on waiting may refuse all but the first.
        assert None in outcomes, outcomes
        assert all(isinstance(outcome, gr.QueueTimeout | None) for outcome in outcomes), outcomes

    def _model(self, load_fails=False):
        return (Streaming if self.kind == "streaming" else Model)(self, load_fails)

    def _groups(self):
        limiter = self.dice.choice([None, None, gr.RateLimiter(resources={"memory": 1})])
        return [gr.InstanceGroup(self.dice.randint(1, 3), rate_limiter=limiter)]

    def _config(self):
        dice = self.dice
        delay, preferred = dice.choice([0, 0.002]), dice.choice([[], [2], [2, 4]])
        config = gr.ModelConfig(
            max_batch_size=4,
            instance_group=self._groups(),
            execution_timeout=0.05,
            isolate_failures=dice.random() < 0.8,
            stream_window=2,
            stream_timeout=0.05,
        )
        if self.kind in ("oldest", "direct"):
            oldest = gr.Oldest(
                max_candidate_sequences=dice.randint(1, 6),
                max_queue_delay=delay,
                preferred_batch_size=preferred,
                preserve_ordering=dice.random() < 0.3,
            )
            direct = gr.Direct(max_queue_delay=delay, minimum_slot_utilization=0.5)
            settings = gr.SequenceBatching(
                **{self.kind: oldest if self.kind == "oldest" else direct},
                state=dice.choice([[], [STATE]]),
                max_sequence_idle=0.02,
                max_backlog=8,
            )
            return replace(config, sequence_batching=settings)
        ordered = dice.random() < 0.3
        limits = gr.QueuePolicy(
            max_queue_size=dice.choice([0, 6]),
            default_timeout=dice.choice([0, 0.01]),
            timeout_action="REJECT" if ordered else dice.choice(["REJECT", "DELAY"]),
        )
        timing = {"max_queue_delay": delay, "preferred_batch_size": preferred}
        batching = gr.DynamicBatching(
            **dice.choice([timing, timing, {"latency_target": 0.02}]),
            preserve_ordering=ordered,
            priority_levels=0 if ordered else dice.choice([0, 3]),
            default_queue_policy=limits,
        )
        cache = gr.ResponseCache() if self.kind == "dynamic" and dice.random() < 0.4 else None
        return replace(config, dynamic_batching=batching, response_cache=cache)

    async def _change(self):
        fails = self.dice.random() < 0.2
        try:
            if self.dice.random() < 0.5:
                await self.model.update(instance_group=self._groups())
            else:
                self.moves = bool(
                    self.config.sequence_batching and self.config.sequence_batching.state
                )
                config = replace(self.config, instance_group=self._groups())
                await self.engine.load("m", self._model(fails), config)
        except gr.ModelError:
            assert fails or self.crashed
        except gr.Unavailable:
            assert self.closing

    def _crash(self):
        """Make any one of the engine's actors raise."""
        actor = self.dice.choice(list(self.engine.registry.supervisor.actors))
        self.crashes += 1
        self.upset |= actor.kind == "Instance"
        actor.crashed(Planted())

    def _row(self, number, count=1):
        fault = self.dice.choice(self.faults)
        self.upset |= fault == HANG
        return fault, {"x": np.array([[number, fault]] * count)}

    def _check_error(self, error, fault):
        """Only the guilty fail, unless something happened that the whole batch shares."""
        self.history.append((self.now(), type(error).__name__))
        assert "poison" not in str(error) or fault == POISON, "a neighbour's error was shown"
        if isinstance(error, gr.Unavailable):
            assert self.closing or (self.fault and self.fault.raised), error
        elif isinstance(error, gr.ModelError) and not fault:
            isolates = self.config.isolate_failures and not self.config.sequence_batching
            shared = not isolates and "Any of them may be the cause" in str(error)
            assert self.upset or self.crashed or shared, error

    async def _request(self):
        dice = self.dice
        number = dice.randint(1, 6) if self.config.response_cache else next(self.numbers)
        fault, inputs = self._row(number, dice.choice([1, 1, 1, 3]))
        options = {
            "priority": dice.randrange(4),
            "queue_timeout": dice.choice([None, None, 0.004]),
            "request_id": dice.choice([None, next(self.numbers)]),
        }
        try:
            if self.kind == "dynamic":
                responses = [await self.front.infer(inputs, **options)]
            else:
                responses, pause = [], dice.choice([0, 0, 0.004, 0.1])
                async with self.front.stream(inputs, **options) as stream:
                    async for response in stream:
                        responses.append(response)
                        await asyncio.sleep(pause)
                assert len(responses) == 4
        except gr.Error as error:
            assert not isinstance(error, gr.InvalidRequest), error
            self._check_error(error, fault)
        else:
            assert not fault and all(np.array_equal(r["y"], inputs["x"]) for r in responses)

    async def _sequence(self):
        if self.dice.random() < 0.5:
            try:
                async with self.model.sequence() as held:
                    await self._steps(lambda inputs, first, **o: held.infer(inputs, **o), held.end)
            except gr.Unavailable as error:
                self._check_error(error, 0)
            return
        sequence_id = f"s{next(self.numbers)}"

        def send(inputs, first, **options):
            self.lives[sequence_id] += first
            return self.model.infer(inputs, sequence_id=sequence_id, start=first, **options)

        # The second life reuses the id, often while the first is still ending.
        await self._steps(send, None)
        await self._steps(send, None)

    async def _steps(self, send, end):
        dice, total = self.dice, 0
        count, ends = dice.randint(1, 5), dice.random() < 0.7
        calls, together = [], dice.random() < 0.4
        try:
            for index in range(count):
                fault, inputs = self._row(number := next(self.numbers))
                last, timeout = ends and index == count - 1, dice.choice([None, None, 0.01])
                call = asyncio.ensure_future(
                    send(inputs, not index, end=last, queue_timeout=timeout)
                )
                calls.append((number, fault, call))
                await asyncio.sleep(0 if together else dice.choice([0.001, 0.008, 0.03]))
            for number, fault, call in calls:
                try:
                    response = await call
                except (gr.InvalidRequest, gr.QueueFull, gr.QueueTimeout) as error:
                    self.history.append((self.now(), type(error).__name__))
                    if number == calls[0][0]:
                        return  # With its START refused, later steps may join the life before.
                except gr.Error as error:
                    self._check_error(error, fault)
                    if isinstance(error, gr.Unavailable) or "crashed" in str(error):
                        return
                else:
                    total += number
                    assert response["y"].item() == total, "state crossed sequences, or was lost"
            if end and not ends:
                try:
                    assert (await end())["y"].item() == total
                except gr.Error as error:
                    self._check_error(error, 0)
        finally:
            for *_, call in calls:
                call.cancel()
            await asyncio.gather(*(call for *_, call in calls), return_exceptions=True)

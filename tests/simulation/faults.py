"""Raises one exception at a chosen call inside the actors' code."""

import asyncio
import dis
import logging
import random
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import looptime

import greenroom_actors

ACTORS = str(Path(greenroom_actors.__file__).parent)


class Planted(Exception):
    pass


class Fault:
    """Counts each function's calls while it is `armed`, and raises at one of them."""

    def __init__(self, function=None, call=0):
        self.function, self.call = function, call
        self.calls = Counter()
        self.raised = False
        self.in_hook = False  # It then counts as that hook's failure, and the hook has not run.

    def __repr__(self):
        return f"call {self.call} of {self.function}"

    @contextmanager
    def armed(self):
        before = sys.gettrace()
        sys.settrace(None if self.raised else self._trace)
        try:
            yield
        finally:
            sys.settrace(before)

    def _trace(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith(ACTORS) and not self.raised and not _resumes(frame):
            function = code.co_filename[len(ACTORS) + 1 :], code.co_qualname
            self.calls[function] += 1
            if function == self.function and self.calls[function] == self.call:
                self.raised = True
                callers = [caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame)]
                self.in_hook = "LoopExecutor.call.<locals>.run" in callers
                raise Planted


def _resumes(frame):
    """A tracer also sees a "call" each time that a coroutine or a generator goes on."""
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return operation != dis.opmap["RESUME"] or argument & 3 != 0


def on_virtual_time(main):
    """Run a coroutine on a loop of its own. Anything that reaches the loop's handler fails it."""
    complaints = []
    loop = looptime.patch_event_loop(asyncio.new_event_loop(), idle_timeout=1, noop_cycles=1)
    loop.set_exception_handler(lambda _, context: complaints.append(context))
    logging.disable(logging.ERROR)
    try:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            result = runner.run(main)
    finally:
        logging.disable(logging.NOTSET)
    complaints = [c for c in complaints if not isinstance(c.get("exception"), Planted)]
    assert not complaints, complaints
    return result


def with_one_fault(run, seed):
    """Call `run(fault)` twice: to see which calls it makes, and then with one of them raising.

    Every function is as likely as any other, so rare paths are tried as often as the hot one.
    """
    run(survey := Fault())
    dice = random.Random(seed)
    function = dice.choice(sorted(survey.calls))
    fault = Fault(function, dice.randint(1, survey.calls[function]))
    try:
        run(fault)
    except BaseException as error:
        error.add_note(f"With seed {seed}, and a fault in {fault}.")
        raise
    return fault

"""Models that workers import, and ways to watch processes from outside."""

import asyncio
import ctypes
import os
import time
from pathlib import Path

import numpy as np
import psutil

import greenroom as gr

SEGFAULT, HANG, RAISE, INVALID, WAIT = -1, -2, -3, -4, -5


class Picky(Exception):
    """Pickle's own way cannot rebuild it."""

    def __init__(self, what, *, code):
        super().__init__(f"{what} ({code})")
        self.code = code


class Notes:
    """A folder through which a worker and its test signal each other."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def write(self, name, line=""):
        with (self._folder / name).open("a") as file:
            file.write(f"{line}\n")

    def read(self, name):
        path = self._folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def wait(self, name):
        while not self.read(name):
            time.sleep(0.002)

    async def lines(self, name, count=1):
        await eventually(lambda: len(self.read(name)) >= count)
        return self.read(name)


class Doubler(gr.Model):
    """Doubles `x`, and says which process did. Some values of `x` make it misbehave."""

    def __init__(self, notes):
        self.notes = notes

    def load(self, instance):
        self.notes.write("loaded", os.getpid())

    def execute(self, batch):
        x = batch["x"]
        if SEGFAULT in x:
            ctypes.string_at(0)
        if HANG in x:
            self.notes.write("hanging", os.getpid())
            ctypes.PyDLL(None).sleep(600)  # With the GIL held.
        if RAISE in x:
            raise Picky("no good", code=7)
        if INVALID in x:
            raise gr.InvalidRequest("Not that one.")
        if WAIT in x:
            self.notes.write("waiting", os.getpid())
            self.notes.wait("go")
        x *= 2  # The batch is the model's to change.
        return {"y": x, "pid": np.full((len(x), 1), os.getpid())}

    def release(self, sequence_id, why):
        self.notes.write("released", f"{sequence_id} {why}")

    def unload(self):
        self.notes.write("unloaded", os.getpid())


class Adder(Doubler):
    """A running total of abs(x), kept in implicit state, the state dict, or the model itself."""

    def __init__(self, notes, keeps_in):
        super().__init__(notes)
        self.keeps_in = keeps_in
        self.totals = {}

    def execute(self, batch):
        x, outputs = abs(batch["x"]), super().execute(batch)
        if self.keeps_in == "implicit":
            total = batch["before"] + x
            return outputs | {"y": total, "after": total}
        for request in batch.requests:
            totals = request.state if self.keeps_in == "dict" else self.totals
            total = totals.get(request.sequence_id, 0) + x[request.rows].sum()
            outputs["y"][request.rows] = totals[request.sequence_id] = total
        return outputs


async def eventually(condition):
    async with asyncio.timeout(150):
        while not condition():
            await asyncio.sleep(0.005)


def running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pid_of(response):
    return int(response["pid"][0, 0])

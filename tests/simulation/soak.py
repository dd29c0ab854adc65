"""Runs the simulation on fresh seeds for as long as asked, or replays one."""

import argparse
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from simulation.world import simulate, simulate_a_fault

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--seed", type=int, help="replay this seed, and print its history")
options = parser.parse_args()

if options.seed is not None:
    print(*simulate(options.seed), sep="\n")
    print(f"They also held with a fault in {simulate_a_fault(options.seed)}.")
else:
    first = seed = random.randrange(2**32)
    until = time.monotonic() + 60 * options.minutes
    while time.monotonic() < until:
        simulate(seed)
        simulate_a_fault(seed)
        seed += 1
    print(f"The invariants held for {seed - first} seeds from {first}.")

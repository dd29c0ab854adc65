"""An ensemble of three Python-backend models that do nothing, here and in the real Triton server.

    python benchmarks/ensembles.py

The peers, the client and CALLERS are those of serving.py.
"""

import signal
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import harness
import serving
import serving_servers as servers

TENSORS = "x", "first", "second", "y"
HEAD = """
platform: "ensemble"
max_batch_size: 32
input { name: "x" data_type: TYPE_FP32 dims: 16 }
output { name: "y" data_type: TYPE_FP32 dims: 16 }
"""
STEP = """step {{
  model_name: "make_{writes}" model_version: -1
  input_map {{ key: "x" value: "{reads}" }} output_map {{ key: "y" value: "{writes}" }}
}}"""


def write_ensemble(repository):
    for tensor in TENSORS[1:]:
        servers.write_model(repository, f"make_{tensor}")
    steps = "\n".join(STEP.format(reads=a, writes=b) for a, b in pairwise(TENSORS))
    Path(repository, "noop", "1").mkdir(parents=True)
    Path(repository, "noop", "config.pbtxt").write_text(f"{HEAD}ensemble_scheduling {{ {steps} }}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the servers are stopped.
    print(harness.machine())
    with tempfile.TemporaryDirectory() as repository:
        write_ensemble(repository)
        with servers.greenroom(repository) as ours, servers.triton(repository) as theirs:
            for callers in serving.CALLERS:
                samples = harness.interleave(
                    {
                        name: partial(serving.analyze, server, "http", callers, [])
                        for name, server in [("greenroom", ours), ("Triton", theirs)]
                    }
                )
                harness.report(f"Three steps, {callers} callers", samples, "requests/s", ["Triton"])

"""`greenroom serve` against the real Triton server and LitServe, and under overload.

    python benchmarks/serving.py [http] [grpc] [stream] [litserve] [overload]

Both greenroom and Triton serve the same repository, with a Python-backend model that does nothing.
The client is perf_analyzer, on the same cores. CALLERS sets its concurrencies, as in "1,32,256".
"""

import csv
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

import psutil

import harness
import serving_overload
import serving_servers as servers

CALLERS = [int(count) for count in os.environ.get("CALLERS", "1,32").split(",")]
JSON = ["--input-tensor-format=json", "--output-tensor-format=json"]
TRITON = {"Triton": servers.triton}
LITSERVE = {"LitServe": servers.litserve, "LitServe, unbatched": partial(servers.litserve, rows=1)}
# Each section's title, protocol and perf_analyzer flags, and its peers.
SECTIONS = {
    "http": ("HTTP, binary tensors", "http", [], TRITON),
    "grpc": ("gRPC", "grpc", [], TRITON),
    "stream": ("gRPC, streaming", "grpc", ["--streaming"], TRITON),
    "litserve": ("HTTP, JSON tensors", "http", JSON, LITSERVE),
}


def analyze(server, protocol, callers, flags):
    """The mean of three windows of 0.4 s, which perf_analyzer is told to take as stable."""
    libraries = servers.peer_package("nvidia/cuda_runtime/lib")
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as report:
        command = [servers.PEERS / "bin/perf_analyzer", "-m", "noop", "-i", protocol, *flags]
        command += ["-u", f"127.0.0.1:{server.ports[protocol]}", f"--concurrency-range={callers}"]
        command += ["--async", "--max-threads=1", "-p", "400", "-s", "9999", "-f", report.name]
        env = os.environ | {"LD_LIBRARY_PATH": libraries}
        ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=10)
        if ran.returncode:
            sys.exit(f"perf_analyzer failed:\n{ran.stdout}{ran.stderr}")
        (row,) = csv.DictReader(report)
    return {
        "requests/s": float(row["Inferences/Second"]),
        "p50 us": float(row["p50 latency"]),
        "p99 us": float(row["p99 latency"]),
    }


def compare(title, protocol, flags, peers):
    with ExitStack() as stack:
        repository = stack.enter_context(tempfile.TemporaryDirectory())
        servers.write_model(repository, "noop")
        starts = {"greenroom": servers.greenroom} | peers

        def afresh(start, callers):
            while True:
                with start(repository) as server:
                    try:
                        return analyze(server, protocol, callers, flags)
                    except subprocess.TimeoutExpired:
                        has_died = psutil.Process(server.pid).status() == psutil.STATUS_ZOMBIE
                        if start is servers.greenroom or not has_died:
                            raise
                        print("The peer died, so its round is run again.")

        if "--streaming" in flags:  # Triton sometimes dies under a busy stream.
            runs = {name: partial(afresh, start) for name, start in starts.items()}
        else:
            running = {
                name: stack.enter_context(start(repository)) for name, start in starts.items()
            }
            runs = {name: partial(analyze, s, protocol, flags=flags) for name, s in running.items()}
        for callers in CALLERS:
            contenders = {name: partial(run, callers) for name, run in runs.items()}
            samples = harness.interleave(contenders)
            harness.report(f"{title}, {callers} callers", samples, "requests/s", list(peers))
            peer = harness.best(samples, peers, "requests/s")
            ratios = harness.ratios(samples, "greenroom", peer, "requests/s")
            harness.print_median(f"\nRate over {peer}'s", ratios)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the servers are stopped.
    chosen = sys.argv[1:] or [*SECTIONS, "overload"]
    if not set(chosen) <= {*SECTIONS, "overload"}:
        sys.exit(__doc__)
    print(harness.machine())
    for section in chosen:
        if section == "overload":
            serving_overload.run()
        else:
            compare(*SECTIONS[section])

"""Several server processes give one set of totals, whichever of them is scraped."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from telemetry.test_prometheus import holds, parse


@pytest.mark.skipif(sys.platform == "win32", reason="passes a socket, and sends SIGINT")
def test_uvicorns_workers_share_their_metrics(tmp_path):
    def get(path):  # A new connection each time, which either worker may accept.
        return client.get(path, headers={"connection": "close"}).content

    with socket.create_server(("127.0.0.1", 0)) as bound:
        command = [sys.executable, "-m", "uvicorn", "telemetry.several_processes:app"]
        command += ["--workers=2", f"--fd={bound.fileno()}", "--timeout-worker-healthcheck=120"]
        environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
        folder, url = Path(__file__).parents[1], f"http://127.0.0.1:{bound.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=environment, cwd=folder, pass_fds=[bound.fileno()]) as it,
            httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
        ):
            try:
                served, scraped, until = Counter(), [0], time.monotonic() + 120
                while len(served) < 2 or scraped[-1] < served.total():
                    assert time.monotonic() < until, (served, scraped)
                    if len(served) < 2:
                        served[get("/infer")] += 1
                    scraped.append(parse(get("/metrics")).get("nv_inference_request_success", 0))
                    time.sleep(0.02)
                totals = {
                    "nv_inference_request_success": served.total(),
                    "greenroom_request_duration_seconds_bucket +Inf 1": served.total(),
                    "greenroom_batches_total no_delay": served.total(),
                }
                time.sleep(0.2)  # The rest of that same publication.
                for path in ["/metrics", "/own"] * 4:
                    holds(parse(get(path)), totals | {"greenroom_model_ready": 2})
                assert b"# TYPE greenroom_request_duration_seconds histogram" in get("/metrics")
                get("/infer")
            finally:
                it.send_signal(signal.SIGINT)
    assert scraped == sorted(scraped)
    MultiProcessCollector(registry := CollectorRegistry(), str(tmp_path))
    after = {name: count + 1 for name, count in totals.items()} | {"greenroom_model_ready": 0}
    holds(parse(generate_latest(registry)), after)

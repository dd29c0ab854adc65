"""A private Ray cluster on loopback, for the examples, tests and benchmarks. Needs Linux.

Left alone, Ray reports usage, finds its own address by way of a public DNS server, and asks three
clouds' metadata services where it runs. Settings turn off the first two. The third has none, so the
server that does it is patched out. A patch may not hold in another release, so the whole program
also runs in a network namespace of its own, with nothing in it but loopback.
"""

import fcntl
import inspect
import os
import socket
import struct
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

# With a PID namespace too, every process of the cluster ends when the program does.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: its address is 127.0.0.1.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A dead node is noticed in about two seconds, not twenty.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
}
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def sealed(command):
    """The same command, in namespaces of its own."""
    return [*UNSHARE, *command]


def seal():
    """Start this program again, sealed, unless it already is."""
    if not _is_sealed():
        os.execvp("unshare", sealed([sys.executable, *sys.orig_argv[1:]]))


@contextmanager
def cluster(**head):
    """Start a head node and join it. Gives a `ray.cluster_utils.Cluster`, to add nodes to."""
    if not _is_sealed() or "ray" in sys.modules:
        raise RuntimeError("Call seal() first, and import ray only once the cluster has started.")
    with socket.socket() as any_socket:
        # As `ip link set lo up`, where that program may be absent.
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # Socket paths are short.
        os.environ.update(SETTINGS, RAY_TMPDIR=folder, PYTHONPATH=os.pathsep.join(sys.path))
        import ray
        from ray.cluster_utils import Cluster

        # Newer releases would leave a token in the home folder. No one else can reach this cluster.
        has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters
        started = Cluster(enable_token_auth=False) if has_tokens else Cluster()
        try:
            # That server asks for the metadata even with usage reports and the dashboard off.
            with patch("ray._private.node.Node.start_api_server"):
                started.add_node(include_dashboard=False, no_monitor=True, **head)
            ray.init(address=started.address, logging_level="error")
            yield started
        finally:
            ray.shutdown()
            for node in [*started.worker_nodes, *filter(None, [started.head_node])]:
                started.remove_node(node, allow_graceful=False)


def _is_sealed():
    """A container's first process has that id too, but it has routes that lead out."""
    tables = [Path("/proc/net", name) for name in ("route", "ipv6_route")]
    routes = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    return os.getpid() == 1 and all(route[0] == "Iface" or "lo" in route for route in routes)

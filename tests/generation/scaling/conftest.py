import socket
import threading
from contextlib import suppress

import pytest
import transformers as tf

from generation import tiny
from generation.scaling.calls import UNEVEN, save_tokenizer
from greenroom.backends.llm import memory
from greenroom.backends.llm.paging import KVMemory
from greenroom.backends.llm.parallel import all_reduce, processes, runner, worker


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """The folder of a model with SmolLM2's 9 heads and 3 KV heads, and with a tokenizer."""
    folder = tmp_path_factory.mktemp("uneven")
    tiny.build(tf.LlamaConfig(**UNEVEN), folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(autouse=True)
def poisoned_cache(monkeypatch):
    """Reading a slot that was never written spoils the output."""
    allocate = KVMemory.__init__

    def poison(cache, *args):
        allocate(cache, *args)
        for pool in cache._pools:
            pool.fill_(float("nan") if pool.is_floating_point() else -1)

    monkeypatch.setattr(KVMemory, "__init__", poison)
    monkeypatch.setattr(memory, "cache_budget", lambda *_: 2**21)  # Filling takes time.


@pytest.fixture
def ranks(monkeypatch):
    """Workers run as threads, over real gloo, since a process takes seconds to import PyTorch.

    Gives every rank's runner, as they load.
    """
    loaded, build = [], runner.RankRunner.__init__

    def load(self, *args):
        build(self, *args)
        loaded.append(self)

    class Thread:
        pid = 0
        ending = None

        def __init__(self, target, env, on_exit):
            near, far = socket.socketpair()
            self.sockets = [near]
            self._thread = threading.Thread(target=self._run, args=(far, on_exit), daemon=True)
            self._thread.start()

        def _run(self, far, on_exit):
            worker.serve(far)
            self.ending = "returned"
            on_exit()

        def kill(self):
            with suppress(OSError):
                self.sockets[0].shutdown(socket.SHUT_RDWR)

        def wait(self, seconds):
            self._thread.join(seconds)

    monkeypatch.setattr(processes, "Child", Thread)
    monkeypatch.setattr(all_reduce, "_SPIN_SECONDS", 0)  # These ranks share one GIL.
    monkeypatch.setattr(runner.RankRunner, "__init__", load)
    return loaded

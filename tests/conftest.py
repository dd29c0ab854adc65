import logging
import os
import signal
import threading

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# Or each child process would spend half of its start on compiling the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job starts with Ctrl-C ignored, and so would every child of the tests.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_hidden_crashes(request):
    """A restart would hide a crash from the test that caused it, unless the log is checked."""
    records = []

    class Collect(logging.Handler):
        def emit(self, record):
            if record.name == "asyncio" or record.getMessage().startswith("Actor "):
                records.append(self.format(record))

    handler = Collect(logging.ERROR)
    logging.getLogger().addHandler(handler)
    yield
    logging.getLogger().removeHandler(handler)
    if not request.node.get_closest_marker("crashes"):
        assert not records, "\n".join(records)


def pytest_configure(config):
    config.addinivalue_line("markers", "crashes: makes an actor crash on purpose")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates on purpose, which pytest-xdist cannot send."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture
def gpu(monkeypatch):
    """A GPU's fast paths run on the CPU. Counts each kernel's launches, captures and replays."""
    from emulated_gpu import emulate

    yield from emulate(monkeypatch)


@pytest.fixture(autouse=True)
def _threads_of_earlier_tests():
    from support import earlier_threads

    earlier_threads.update(threading.enumerate())

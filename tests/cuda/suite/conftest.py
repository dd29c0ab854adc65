"""Runs every test on the stand-in driver, or with `--real-gpu` on the real one.

A test that takes the `standin` fixture uses its controls, so it runs on the stand-in only.
"""

import asyncio
import gc
import inspect
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from foreign import ForeignFramework
from standin import StandIn

import greenroom_kernels as gk
from greenroom_actors.collector.gpu import collector as device_collector
from greenroom_kernels import device as device_module
from greenroom_runtime.tensors.gpu import blocking, transfer


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--real-gpu", action="store_true", help="use the real driver")
    parser.addoption("--seed", type=int, default=0, help="vary the data and the order of work")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """It imports PyTorch, which could load the real driver before the stand-in."""
    return (collection_path.name == "test_ranks.py" and not config.getoption("--real-gpu")) or None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    def applies(item: pytest.Function) -> bool:
        if not config.getoption("--real-gpu"):
            return not item.get_closest_marker("real_gpu")
        if item.get_closest_marker("two_gpus") and gk.device_count() < 2:
            return False
        return "standin" not in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60))
    return (yield)


@pytest.fixture(scope="session")
def loaded_standin(pytestconfig: pytest.Config) -> StandIn | None:
    if pytestconfig.getoption("--real-gpu"):
        return None
    loaded = StandIn(pytestconfig.cache.mkdir("standin"))
    assert gk.get_device(0).name == "Stand-in GPU", "another driver was loaded first"
    gc.freeze()  # Every test ends with a collection, which need not visit the imports.
    return loaded


@pytest.fixture
def seed(request: pytest.FixtureRequest) -> int:
    return zlib.crc32(request.node.name.encode()) + request.config.getoption("--seed")


@pytest.fixture
def rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed)


@pytest.fixture(autouse=True)
def checked(loaded_standin: StandIn | None, seed: int) -> Iterator[None]:
    """Fails any test in which the stand-in saw a problem, or that leaked."""
    if loaded_standin is None:
        yield
        return
    loaded_standin.reset(seed)
    before = loaded_standin.live()
    yield
    blocking.shared_resources.cache_clear()
    device_collector._idle_streams.clear()
    transfer.copy_kernels.cache_clear()
    gc.collect()
    lost = [device for device in device_module._devices.values() if device.fault]
    for device in lost:
        device.fault = None  # Unlike a real device, the stand-in recovers at its next reset.
    assert loaded_standin.problems() == []
    after = loaded_standin.live()
    assert lost or all(now <= was for now, was in zip(after, before)), f"{before} -> {after}"


@pytest.fixture
def standin(loaded_standin: StandIn) -> StandIn:
    return loaded_standin


@pytest.fixture
def foreign_models(monkeypatch: pytest.MonkeyPatch) -> None:
    """Models on a GPU get `foreign.Foreign` tensors, in place of PyTorch's."""
    monkeypatch.setattr(device_collector, "framework", ForeignFramework())


@pytest.fixture
def device() -> gk.Device:
    return gk.get_device(0)


@pytest.fixture
def stream(device: gk.Device) -> Iterator[gk.CudaStream]:
    made = gk.CudaStream(device)
    yield made
    made.close()

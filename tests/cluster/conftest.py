import pytest

pytest.register_assert_rewrite("cluster.contract")


@pytest.fixture
def notes(tmp_path):
    from cluster.worker_models import Notes

    return Notes(tmp_path)


@pytest.fixture(autouse=True)
def cached_bytecode(monkeypatch):
    """Or each worker would spend half of its start on compiling the package."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

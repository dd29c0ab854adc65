import pytest

pytest.register_assert_rewrite("cluster.contract")


@pytest.fixture
def notes(tmp_path):
    from cluster.worker_models import Notes

    return Notes(tmp_path)

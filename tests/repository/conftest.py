import pytest

import greenroom as gr
from repository.building import write


@pytest.fixture
async def engine():
    async with gr.Engine() as engine:
        yield engine


@pytest.fixture
def load(engine, tmp_path):
    """Writes files into the test's repository, and loads it."""

    async def load(files, **options):
        return await engine.load_repository(write(tmp_path, files), **options)

    return load

import pytest

from tests.core.bench import Bench


@pytest.fixture
def bench():
    """Four GPUs that report."""
    return Bench().run(1)

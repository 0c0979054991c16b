"""Every run tries the same examples. FUZZ_SCALE=20 tries twenty times as many."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
RUNAWAY_S = 60 * SCALE

settings.register_profile(
    "properties",
    max_examples=100 * SCALE,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("properties")


@pytest.fixture(autouse=True)
def no_runaway():
    """Ends a parser that would take hours. It counts CPU time, so a busy machine does not matter."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("this parser does not come to an end"))
    signal.setitimer(signal.ITIMER_VIRTUAL, RUNAWAY_S, 1)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.fixture
def save(tmp_path):
    def write(content, name="file"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
        return path

    return write

import subprocess

import pytest

pytest.register_assert_rewrite(
    "tests.harness", "tests.core.bench", "tests.core.health_bench", "tests.core.policy_bench"
)

from tests.harness import Engine, until  # noqa: E402

collect_ignore = ["qemu"]  # They run only where their folder is named, as by scripts/test-qemu.


@pytest.fixture
def prepare(tmp_path):
    """Makes engines that have not started yet. At the end, each must stop cleanly and have logged no exception."""
    engines = []

    def make(*flags, folder=tmp_path, **options):
        engines.append(Engine(folder, *flags, **options))
        return engines[-1]

    yield make
    running = [engine for engine in engines if engine.process and engine.process.poll() is None]
    assert [engine.stop() for engine in running] == [0] * len(running)
    assert not any("Traceback" in engine.log for engine in running), running[0].log


@pytest.fixture
def engine(prepare):
    """A simulated workstation whose three GPUs report."""
    engine = prepare().start()
    until(engine.reporting, [0, 1, 2])
    return engine


@pytest.fixture
def server(prepare, tmp_path):
    """Four simulated H100s that report."""
    engine = prepare("--actions-dir", tmp_path / "actions", preset="h100")
    for slot in range(4, 8):
        engine.machine.remove(slot, 5)
    until(engine.start().reporting, [0, 1, 2, 3])
    return engine


@pytest.fixture
def cluster(prepare, tmp_path):
    """Three simulated nodes of two H100s, with each one's token in a file that is named for its port."""
    engines = [prepare(preset="h100", folder=tmp_path / name) for name in "abc"]
    for engine in engines:
        for slot in range(2, 8):
            engine.machine.remove(slot, 5)
        until(engine.start().reporting, [0, 1])
        (tmp_path / f"token-{engine.address.partition(':')[2]}").write_text(engine.token)
    return engines


@pytest.fixture
def kubelet(tmp_path_factory):
    from tests.kubelet import Kubelet

    fake = Kubelet(tmp_path_factory.mktemp("k") / "sock")  # A socket's path must be short.
    yield fake.start()
    fake.stop()


@pytest.fixture
def spawn():
    """Starts processes that are killed when the test ends."""
    processes = []

    def start(words, **options):
        processes.append(subprocess.Popen([str(word) for word in words], text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        with process:  # Closes its pipes, and waits.
            pass

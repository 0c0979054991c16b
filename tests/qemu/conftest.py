import pytest

from tests.qemu import image
from tests.qemu.guest import ALL_OK, Guest, until


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    """One guest for all tests, with the unit installed as the manual says."""
    image.build()
    guest = Guest(tmp_path_factory.mktemp("qemu"))  # A socket's path must be short.
    guest.start()
    try:
        guest.connect()
        guest.run(f"cp {image.CHECKOUT}/deploy/systemd/hostengine.service /etc/systemd/system/")
        guest.run("systemctl enable --now hostengine")
        yield guest
    finally:
        guest.stop()


@pytest.fixture
def guest(booted):
    """Its two GPUs report, and the node is healthy. A test has to leave it so."""
    until(booted.states, ALL_OK)
    yield booted
    log = booted.run("journalctl --unit hostengine --output cat")
    print(*log.splitlines()[-40:], sep="\n")  # pytest shows this after a failure.
    assert "Traceback" not in log
    until(booted.states, ALL_OK)
    until(booted.incidents, [])

import socket
from types import SimpleNamespace

import pytest

from hostengine.core.messages import GATHER_S, Heartbeat, Lost, Readings, unframe
from hostengine.driver import channel

FIRST, SECOND = (Readings(bus_id, 0, 0, {150: 40}) for bus_id in "ab")


@pytest.fixture
def send(monkeypatch):
    """Sends a message at some moment of a second, and returns all that the engine gets by that."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    sender = channel.Channel(theirs.detach())

    def send(moment, message, can_wait=False):
        monkeypatch.setattr(channel, "time", SimpleNamespace(monotonic=lambda: 1000 + moment))
        sender.send(message, can_wait)
        try:
            return unframe(bytearray(ours.recv(1 << 16)))
        except BlockingIOError:
            return []

    with ours:
        yield send


@pytest.mark.parametrize("last", [Heartbeat(()), Lost("b", "gone")])
def test_readings_just_before_a_heartbeat_go_with_the_next_message_in_order(send, last):
    assert send(0.001, FIRST, can_wait=True) == send(0.002, SECOND, can_wait=True) == []
    assert send(GATHER_S, last) == [FIRST, SECOND, last]


def test_a_reading_that_has_missed_the_heartbeat_does_not_wait_for_the_next(send):
    assert send(GATHER_S + 0.001, FIRST, can_wait=True) == [FIRST]

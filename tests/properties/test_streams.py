"""Messages from the driver process, and server-sent events."""

import socket

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dcgmi_py import Client, ClientError, Refused, Unreachable
from dcgmi_py.transport import Transport
from hostengine.api import sse
from hostengine.core.messages import Heartbeat, Lost, Readings, frame, unframe
from tests.properties.inputs import chunks, near, pieces

values = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | pieces("\n\ndata: 1", "\nevent: error")
readings = st.dictionaries(st.integers(), values, max_size=3).map(lambda found: Readings("bus", 1.0, 0.0, found))
messages = readings | st.builds(Lost, st.text(), st.text()) | st.just(Heartbeat(()))
ERROR = "event: error\n" + sse.data({"code": "unknown_group", "message": "group 2 was deleted"})


@pytest.fixture
def hear(monkeypatch):
    def events_and_end(parts, timeout_s=15):
        """What the client makes of an answer in these chunks."""
        ours, theirs = socket.socketpair()
        monkeypatch.setattr(Transport, "_connect", lambda _, connection: setattr(connection, "sock", theirs))
        body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts if part)
        with ours, theirs:
            ours.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%s0\r\n\r\n" % body)
            events = []
            with pytest.raises(ClientError) as end:
                events.extend(Client(token="given", timeout_s=timeout_s).stream_events())
        return events, end.value

    return events_and_end


@given(st.lists(messages, max_size=4), st.data())
def test_messages_come_back_wherever_the_reads_end(sent, data):
    buffer, received = bytearray(), []
    for chunk in data.draw(chunks(b"".join(map(frame, sent)))):
        buffer += chunk
        received += unframe(buffer)
    assert (received, list(map(type, received)), buffer) == (sent, list(map(type, sent)), b"")


@given(sent=st.lists(st.dictionaries(st.text(), values, max_size=2), max_size=4), fails=st.booleans(), data=st.data())
def test_events_come_back_wherever_the_chunks_end(hear, sent, fails, data):
    text = "".join(f"{sse.KEEPALIVE}id: 1\n{sse.data(event)}" for event in sent) + ERROR * fails
    events, end = hear(data.draw(chunks(text.encode())))
    assert (events, type(end)) == (sent, Refused if fails else Unreachable)


@given(text=near(sse.data({"seq": 1}) + ERROR))
@example(text="event: error\n")
def test_any_stream_ends_with_the_clients_own_error(hear, text):
    events, _ = hear([text.encode(errors="replace")])
    assert len(events) <= text.count("data:")


@given(timeout_s=st.integers(15, 10**20))
def test_any_timeout_that_a_flag_takes_can_be_waited_for(hear, timeout_s):
    assert hear([sse.data(1).encode()], timeout_s)[0] == [1]

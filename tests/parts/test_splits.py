"""A request means the same wherever TCP splits it. The pieces go straight to the protocol, so no kernel joins them."""

import asyncio
import re
import socket
from hashlib import sha256
from itertools import accumulate, pairwise

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from hostengine.api.connection import HttpConnection, Served
from hostengine.api.parser import HEAD_BYTES

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
LOOKALIKE = b"a\r\nUpgrade: h2c\r\n\r\nGET /inner HTTP/1.1\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n"
GET = b"GET /a HTTP/1.1\r\n\r\n"
PIECES = [
    GET,
    GET,
    GET * 2,
    GET + GET[:5],
    GET[:5],
    GET[5:],
    GET[5:] + GET[:5],
    b"GET /b HTTP/1.1\r\nA: b\r\n\r\n",
    LAST,
]


def post(body, headers=b""):
    return b"POST /a?b HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (headers, len(body), body)


def chunked(body, headers=b"", trailers=b""):
    head = b"POST /a?b HTTP/1.1\r\n%sTransfer-Encoding: chunked\r\n\r\n" % headers
    return head + b"%x\r\n%s\r\n0\r\n%s\r\n" % (len(body), body, trailers)


def summary(body, target=b"/a?b", marks=()):
    return b"%s %s %s" % (target, b",".join(marks), sha256(body).hexdigest().encode())


async def echo(scope, receive, send):
    body = b""
    has_more = True
    while has_more:
        message = await receive()
        body += message.get("body", b"")
        has_more = message.get("more_body")
    marks = [value for name, value in scope["headers"] if name == b"mark"]
    answer = b"<%s>" % summary(body, scope["raw_path"] + b"?" + scope["query_string"], marks)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": answer})


ECHO = Served(echo)
ENDED = summary(b"", b"/last?")


async def answers(data, cuts, served=ECHO):
    """What the app saw of each request, and the status of each that it did not see."""
    ours, theirs = socket.socketpair()
    connection = HttpConnection(served, ours, ("", 0), id, id)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
    reader, writer = await asyncio.open_unix_connection(sock=theirs)
    for start, end in pairwise([0, *cuts, len(data)]):
        connection.data_received(data[start:end])
        await asyncio.sleep(0)
    received = await asyncio.wait_for(reader.read(), 20)
    writer.close()
    return [seen or status for seen, status in re.findall(rb"<(.*?)>|HTTP/1.1 ([^2]..)", received)]


CASES = {
    "an offer": (post(b"{}", OFFER) + LAST, [summary(b"{}"), ENDED]),
    "an offer with chunks": (chunked(b"{}", OFFER) + LAST, [summary(b"{}"), ENDED]),
    "an offer and a close": (post(b"{}", b"Connection: close, upgrade\r\nUPGRADE:h2c\r\n") + LAST, [summary(b"{}")]),
    "an offer among other headers": (
        post(b"{}", b"Mark:\r\n" + OFFER + b"Mark:  b \r\n") + LAST,
        [summary(b"{}", marks=[b"", b"b"]), ENDED],
    ),
    "offers in a pipeline": (
        b"GET /a?b HTTP/1.1\r\n" + OFFER + b"\r\n" + post(b"1", OFFER) + post(b"2") + post(b"3", OFFER) + LAST,
        [summary(b""), summary(b"1"), summary(b"2"), summary(b"3"), ENDED],
    ),
    "bodies that look like an offer": (
        post(LOOKALIKE) + post(LOOKALIKE, OFFER) + chunked(LOOKALIKE, OFFER) + LAST,
        [summary(LOOKALIKE), summary(LOOKALIKE), summary(LOOKALIKE), ENDED],
    ),
    "trailers": (chunked(b"{}", trailers=b"Mark: late\r\nUpgrade: h2c\r\n") + LAST, [summary(b"{}"), ENDED]),
    "blank lines between requests": (post(b"1") + b"\r\n" + LAST, [summary(b"1"), ENDED]),
    "nonsense after good requests": (post(b"1") + post(b"2") + b"\0\r\n\r\n", [summary(b"1"), summary(b"2"), b"400"]),
    "a bad chunk after a good request": (post(b"1") + chunked(b"2").replace(b"\n0", b"\nz"), [summary(b"1"), b"400"]),
    "a tunnel": (post(b"1") + b"CONNECT /a HTTP/1.1\r\n\r\n" + LAST, [summary(b"1"), b"400"]),
}


@pytest.mark.parametrize(("data", "expected"), CASES.values(), ids=CASES)
def test_every_split_gives_the_same_answers(data, expected):
    async def scenario():
        assert await answers(data, []) == expected
        assert await answers(data, range(1, len(data))) == expected
        for cut in range(1, len(data)):
            assert await answers(data, [cut]) == expected, data[:cut]

    uvloop.run(scenario())


@settings(deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_a_request_that_is_not_parsed_again_gets_the_same_answer(pieces):
    def shortcut(scope):
        text = b"<%s %d>" % (scope["raw_path"], len(scope["headers"]))
        return 200, [(b"content-length", b"%d" % len(text))], text

    async def app(scope, receive, send):
        status, headers, body = shortcut(scope)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    data = b"".join(pieces) + b"\r\n\r\n" + LAST
    cuts = list(accumulate(map(len, pieces)))
    assert uvloop.run(answers(data, cuts, Served(app, shortcut=shortcut))) == uvloop.run(
        answers(data, cuts, Served(app))
    )


def test_a_large_body_does_not_count_against_the_request_after_it():
    body = b"x" * 2 * HEAD_BYTES
    data = post(body, OFFER) + LAST

    async def scenario():
        for cut in range(len(data) - len(LAST) - 2, len(data) + 1):
            assert await answers(data, [cut]) == [summary(body), ENDED], data[cut:]

    uvloop.run(scenario())


@pytest.mark.parametrize(("length", "is_served"), [(HEAD_BYTES - 100, True), (HEAD_BYTES, False)])
def test_the_limit_on_a_head_is_the_same_for_every_split(length, is_served):
    data = LAST.replace(b"Connection", b"Long: " + b"x" * length + b"\r\nConnection")

    async def scenario():
        for cut in (*range(0, len(data), 1000), *range(len(data) - 30, len(data))):
            assert await answers(data, [cut]) == ([ENDED] if is_served else []), cut

    uvloop.run(scenario())


def test_endless_trailers_and_a_large_queue_are_dropped():
    trailers = chunked(b"{}", trailers=b"Long: " + b"x" * 3 * HEAD_BYTES + b"\r\n") + LAST
    queue = post(b"1") + post(b"x" * HEAD_BYTES) + LAST
    assert uvloop.run(answers(trailers, range(0, len(trailers), 10_000))) == []
    assert uvloop.run(answers(queue, [])) == []

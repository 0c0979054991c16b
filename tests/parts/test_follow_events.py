"""`Client.follow_events`, against a journal that does what a script says."""

from itertools import islice

import pytest

from dcgmi_py import Client, Refused, Unreachable, journal


def events(first, last, time=1.0):
    return [{"seq": seq, "time": time, "kind": "xid"} for seq in range(first, last + 1)]


class Engines:
    """Each stream gives what its journal has and breaks. The next entry then holds: a journal, or an error."""

    def __init__(self, *script):
        self.script = list(script)

    def read_pages(self, path):
        return self._journal()

    def request(self, method, path, since, limit):
        return [event for event in self._journal() if event["seq"] > since][:limit]

    def stream(self, path, has_secrets, on_open, since):
        stored = self._journal()
        on_open()
        yield from (event for event in stored if event["seq"] > since)
        self.script.pop(0)
        raise Unreachable("it is stopping")

    def _journal(self):
        if isinstance(self.script[0], Exception):
            raise self.script.pop(0)
        return self.script[0]


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(journal, "RETRY_S", 0)

    def start(*script, **options):
        client = Client(token="given")
        client._http = Engines(*script, Refused(401, "unauthorized", "the script is over"))
        return client.follow_events(**options)

    return start


def all_of(stream):
    found = []
    with pytest.raises(Refused, match="the script is over"):
        found.extend(each["seq"] if each["kind"] == "xid" else (each["kind"], each["seq"]) for each in stream)
    return found


LOST = ("journal_lost", 0)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param(events(1, 5), [4, 5], id="the same journal"),
        pytest.param(events(4, 5), [4, 5], id="only what was seen has left it"),
        pytest.param(events(7, 8), [("journal_gap", 6), 7, 8], id="more has left it"),
        pytest.param(events(1, 4) + events(6, 6), [4, ("journal_gap", 5), 6], id="one was never stored"),
        pytest.param(events(1, 2, time=2), [LOST, 1, 2], id="a shorter new one"),
        pytest.param(events(1, 3, time=2), [LOST, 1, 2, 3], id="a new one of the same length"),
        pytest.param(events(1, 4, time=0), [LOST, 1, 2, 3, 4], id="a longer new one, with the clock set back"),
        pytest.param(events(1, 2) + events(3, 4, time=2), [LOST, 3, 4], id="a backup"),
    ],
)
def test_it_goes_on_with_what_is_new_and_says_what_is_gone(follow, later, expected):
    assert all_of(follow(events(1, 3), Unreachable("down"), later, later, since=0)) == [1, 2, 3, *expected]


def test_from_now_on_loses_nothing_to_a_break_before_its_first_event(follow):
    assert all_of(follow(events(1, 3), events(1, 5))) == [4, 5]
    assert all_of(follow(events(1, 3), events(1, 4, time=2))) == [LOST, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("since", "expected"), [(0, [5, 6]), (2, [("journal_gap", 4), 5, 6]), (4, [5, 6]), (6, []), (7, [LOST, 5, 6])]
)
def test_since(follow, since, expected):
    assert all_of(follow(events(5, 6), since=since)) == expected


def test_each_break_is_told_once_and_a_full_engine_is_waited_for(follow):
    breaks = []
    script = [events(1, 1), Unreachable("down"), Refused(409, "limit", "full"), events(1, 2)]
    assert all_of(follow(*script, since=0, on_break=breaks.append)) == [1, 2]
    assert list(map(str, breaks)) == ["it is stopping"] * 2


def test_it_gives_up_when_told_to_and_needs_an_engine_to_begin(follow):
    with pytest.raises(Unreachable):
        list(islice(follow(events(1, 1), events(1, 2), since=0, wait_s=0), 2))
    with pytest.raises(Unreachable):
        follow(Unreachable("down"), since=0)

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dcgmi_py.locations import read_token
from hostengine.core import limits
from hostengine.core.definitions import Definitions, FieldGroup, Group, Watch
from hostengine.core.states import Notice
from hostengine.engine.journal import Journal
from hostengine.engine.keeper import restore
from hostengine.store import StoreError
from hostengine.store.database import Damaged, Database
from hostengine.store.folder import claim

DEFINITIONS = Definitions(
    groups={2: Group(2, "o'; DROP TABLE events; -- é", ("GPU-a", "GPU-b"))},
    field_groups={4: FieldGroup(4, "heat", (150, 140))},
    watches={1: Watch(1, 2, (160,), 0.5, 600.0)},
    slots={"00000000:18:00.0": "GPU-a", "00000000:1F:00.0": None},
    detached_in_boot="boot",
    last_group=3,
    last_field_group=4,
    last_watch=1,
)


def journal_of(count):
    journal = Journal([])
    for number in range(count):
        journal.record(Notice("xid", "raised", 0, "GPU-a", {"xid": number}))
    return journal


def execute(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.fixture
def database(tmp_path):
    database = Database(tmp_path)
    database.load()
    database.save(DEFINITIONS, journal_of(200).since(0))
    return database


def test_what_is_saved_comes_back(database, tmp_path):
    definitions, events = Database(tmp_path).load()
    assert definitions == DEFINITIONS
    assert [event["data"]["xid"] for event in events] == list(range(200))


def test_format_1_opens_whole(tmp_path):
    execute(tmp_path / "state.db", Path(__file__).with_name("format_1.sql").read_text())
    definitions, events = Database(tmp_path).load()
    assert definitions == DEFINITIONS
    assert [(event["seq"], event["kind"], event["data"]) for event in events] == [(7, "xid", {"xid": 79})]


def test_the_journal_is_bounded_in_memory_and_on_disk(database, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EVENTS", 50)
    journal = journal_of(300)
    database.save(DEFINITIONS, journal.since(0))
    assert [event["seq"] for event in Database(tmp_path).load()[1]] == list(range(251, 301))
    assert [len(journal.since(seq)) for seq in (0, 298, 300, 999)] == [50, 2, 0, 0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
        lambda data: data.replace(b'"members"', b'"members\xff'),
        lambda data: data.replace(b'"group":2', b'"group":7'),
        lambda data: data.replace(b'"interval_s":0.5', b'"interval_s":0.0'),
    ],
    ids=["junk", "empty", "cut short", "a page", "not UTF-8", "a watch's group", "a watch's interval"],
)
def test_a_damaged_file_is_set_aside_and_never_overwritten(database, tmp_path, damage):
    damaged = damage(database.path.read_bytes())
    for _ in range(2):
        database.path.write_bytes(damaged)
        with pytest.raises(Damaged, match="set aside"):
            Database(tmp_path).load()
        assert Database(tmp_path).load() == (Definitions(), [])
    assert [Path(path).read_bytes() for path in Database(tmp_path).set_aside] == [damaged] * 2


def test_a_newer_format_is_refused_and_left_alone(database, tmp_path):
    execute(database.path, "PRAGMA user_version = 2")
    before = database.path.read_bytes()
    with pytest.raises(StoreError, match="newer release"):
        Database(tmp_path).load()
    assert database.path.read_bytes() == before


def test_a_file_that_was_deleted_is_written_again_in_full(database, tmp_path):
    database.path.unlink()
    database.save(DEFINITIONS, journal_of(3).since(0))
    definitions, events = Database(tmp_path).load()
    assert (definitions, len(events)) == (DEFINITIONS, 3)


def test_a_token_that_others_could_read_is_replaced(tmp_path):
    (tmp_path / "token").write_text("a-token-that-all-could-read\n")
    (tmp_path / "token").chmod(0o644)
    assert claim(tmp_path) == read_token(tmp_path / "token") != "a-token-that-all-could-read"
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["", "short", "two words, both long enough"])
def test_a_bad_token_is_refused(tmp_path, text):
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text(text)
    with pytest.raises(StoreError, match="to get a new"):
        claim(tmp_path)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "token").write_bytes(" secret \r\n\r\n".encode(encoding))
    assert read_token(tmp_path / "token") == "secret"


def test_a_damaged_event_does_not_cost_the_definitions(database, tmp_path):
    database.path.write_bytes(database.path.read_bytes().replace(b'"xid": 150}', b'"xid": 150]'))
    definitions, journal = restore(Database(tmp_path))
    assert (definitions, [event["kind"] for event in journal.since(0)]) == (DEFINITIONS, ["store_damaged"])

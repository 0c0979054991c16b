import asyncio
import os
import resource
import sqlite3
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from dcgmi_py.locations import read_token
from hostengine.core import limits
from hostengine.core.definitions import Definitions, FieldGroup, Group, Watch
from hostengine.core.errors import Refusal
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.engine import poll_thread, state_writer
from hostengine.engine.journal import Journal
from hostengine.engine.state_writer import StateWriter, restore
from hostengine.store import StoreError
from hostengine.store.database import Database
from hostengine.store.folder import Folder
from tests.harness import until

FILES = ("state.db", "state.copy.db")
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


def test_the_journal_is_bounded_in_memory_and_on_disk(database, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EVENTS", 50)
    journal = journal_of(300)
    database.save(DEFINITIONS, journal.since(0))
    assert [event["seq"] for event in Database(tmp_path).load()[1]] == list(range(251, 301))
    assert [len(journal.since(seq)) for seq in (0, 298, 300, 999)] == [50, 2, 0, 0]


damages = pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: bytes(16) + data[16:],
        lambda data: data[:60] + b"junk" + data[64:],
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
        lambda data: data.replace(b'"members"', b'"members\xff'),
        lambda data: data.replace(b'"fields"', b'"fielbs"'),
        lambda data: data.replace(b'"xid": 150}', b'"xid": 151}'),
        lambda data: data.replace(b"watch", b"wetch"),
    ],
    ids=["junk", "header", "format", "empty", "cut short", "a page", "not UTF-8", "a key", "a digit", "a kind"],
)


def spoil(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    return path.read_bytes()


@damages
@pytest.mark.parametrize("name", FILES)
def test_one_damaged_file_is_set_aside_and_costs_nothing(database, tmp_path, name, damage):
    damaged = spoil(tmp_path / name, damage)
    for _ in range(2):  # The first engine is killed before it has written.
        definitions, journal = restore(Database(tmp_path))
        assert (definitions, len(journal.since(0)) >= 200) == (DEFINITIONS, True)
    assert [Path(path).read_bytes() for path in Database(tmp_path).set_aside] == [damaged]


@damages
def test_the_loss_of_both_files_is_named_and_no_number_is_used_again(database, tmp_path, damage):
    for name in FILES:
        spoil(tmp_path / name, damage)
    definitions, journal = restore(Database(tmp_path))
    assert "are lost" in definitions.lost_state[0]
    assert (definitions.last_group, definitions.last_field_group, definitions.last_watch) == (3, 4, 1)
    assert [(event["seq"], event["kind"]) for event in journal.since(7)] == [(201, "store_damaged")]


def test_missing_files_are_a_loss_only_when_both_are_and_an_empty_folder_is_none(database, tmp_path):
    database.path.unlink()
    assert Database(tmp_path).load().definitions == DEFINITIONS
    (tmp_path / "state.copy.db").unlink()
    assert "all groups" in Database(tmp_path).load().definitions.lost_state[0]
    next(tmp_path.glob("issued-*")).unlink()
    definitions, journal = restore(Database(tmp_path))
    assert (definitions, journal.last_seq) == (Definitions(), 0)


def test_an_older_database_is_a_loss(database, tmp_path):
    older = database.path.read_bytes()
    database.save(replace(DEFINITIONS, last_group=9), journal_of(200).since(0))
    database.path.write_bytes(older)
    definitions = Database(tmp_path).load().definitions
    assert (definitions.last_group, "older" in definitions.lost_state[0]) == (9, True)


@damages
def test_files_that_are_damaged_under_the_engine_are_written_from_memory(database, tmp_path, damage):
    assert not database.needs_repair()
    for name in FILES:
        spoil(tmp_path / name, damage)
        os.utime(tmp_path / name, (0, 0))  # A file's time is coarser than this test is long.
    assert database.needs_repair()
    database.save(DEFINITIONS, journal_of(200).since(0))
    reopened = Database(tmp_path)
    assert (reopened.load().definitions, reopened.repairs, len(database.set_aside)) == (DEFINITIONS, [], 2)


def test_routine_writes_spare_the_copy(database, tmp_path):
    before = (tmp_path / "state.copy.db").read_bytes()
    routine = replace(DEFINITIONS, kernel_log_read=("boot", 5))
    database.save(routine, journal_of(200).since(0))
    assert (tmp_path / "state.copy.db").read_bytes() == before
    assert Database(tmp_path).load().definitions == routine


@contextmanager
def full_disk():
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)


def test_events_that_a_full_disk_refused_keep_their_numbers(database, tmp_path):
    for seq in (201, 202):  # Each engine starts and is killed while the disk is full.
        database = Database(tmp_path)
        definitions, journal = restore(database)
        journal.record(Notice("xid", "raised"))
        with pytest.raises(StoreError), full_disk():
            database.save(definitions, journal.since(0))
        assert database.issued_seq == journal.last_seq == seq
    definitions, journal = restore(Database(tmp_path))
    journal.record(Notice("xid", "raised"))
    assert definitions.lost_state[0].startswith("events 201 to 202 are lost")
    assert [[event["seq"] for event in journal.since(seq)] for seq in (199, 201)] == [[200, 203], [203]]


def test_a_save_that_changes_no_row_still_shows_a_full_disk(database):
    with pytest.raises(StoreError), full_disk():
        database.save(replace(DEFINITIONS), journal_of(200).since(0))


@pytest.mark.parametrize("call", ["save", "was_touched"])
def test_a_disk_that_hangs_is_reported_until_it_answers(database, monkeypatch, call):
    monkeypatch.setattr(state_writer, "CHECK_S", 0.01)
    monkeypatch.setattr(state_writer, "STALL_S", 0.5)
    answers = threading.Event()

    def hang(*_):
        answers.wait(60)

    async def scene():
        node = Node(DEFINITIONS)
        writer = StateWriter(database, node, journal_of(200), lambda: None)
        assert writer.trouble is None
        monkeypatch.setattr(Database, call, hang if call == "save" else property(hang))
        running = asyncio.create_task(writer.run())
        if call == "save":
            writer.notify()
        assert "does not answer" in await asyncio.to_thread(until, lambda: writer.trouble)
        answers.set()
        await asyncio.to_thread(until, lambda: writer.trouble, None)
        running.cancel()

    asyncio.run(scene())


def test_an_engine_that_has_stood_still_blames_its_disk_only_once_it_has_caught_up(database, monkeypatch):
    is_over = threading.Event()
    clock = Mock(monotonic=Mock(return_value=0), sleep=lambda seconds: is_over.wait(60))  # No poll returns.
    monkeypatch.setattr(state_writer, "time", clock)
    monkeypatch.setattr(poll_thread, "time", clock)

    async def scene():
        node = Node(DEFINITIONS)
        node.step(0)
        writer = StateWriter(database, node, journal_of(200), lambda: None)
        running = asyncio.create_task(writer.run())
        await asyncio.sleep(0)
        clock.monotonic.return_value = 60
        assert writer.trouble is None
        for now in range(60, 70):
            clock.monotonic.return_value = now
            node.step(now)
        assert "does not answer" in writer.trouble
        running.cancel()

    asyncio.run(scene())
    is_over.set()


def test_a_refused_change_is_not_kept_and_an_amendment_is(database, tmp_path):
    async def scene():
        node = Node(DEFINITIONS)
        writer = StateWriter(database, node, journal_of(200), lambda: None)
        node.amend(lambda old: old.with_slots({"new": None}))
        is_tried = writer.when_stored()
        assert not is_tried()
        for change in (lambda node: node.definitions.without_group(2), lambda node: node.definitions):
            with pytest.raises(Refusal, match="nothing was changed"), full_disk():
                await writer.commit(change)
        assert is_tried()
        await writer.commit(lambda node: node.definitions)
        assert writer.error is None

    asyncio.run(scene())
    for name in FILES:
        stored = Database(tmp_path).load().definitions
        assert ("new" in stored.slots, list(stored.groups), stored.lost_state) == (True, [2], ())
        (tmp_path / name).unlink()


@pytest.mark.parametrize("harm", ["removed", "replaced", "emptied"])
def test_the_folder_is_made_again_with_its_lock_and_its_token(tmp_path, harm, monkeypatch):
    monkeypatch.setattr("hostengine.store.folder.CHECK_S", 0)
    path = tmp_path / "state"
    folder = Folder(path)
    database = Database(path, folder=folder)
    database.save(DEFINITIONS, [])
    for file in path.iterdir():
        file.unlink()
    if harm != "emptied":
        path.rmdir()
    if harm == "replaced":
        path.mkdir()
    assert database.needs_repair()
    database.save(DEFINITIONS, [])
    assert (read_token(path / "token"), Database(path).load().definitions) == (folder.token, DEFINITIONS)
    with pytest.raises(StoreError, match="another engine"):
        Folder(path)


def test_a_newer_format_is_refused_and_left_alone(database, tmp_path):
    execute(database.path, "PRAGMA user_version = 3")
    before = database.path.read_bytes()
    with pytest.raises(StoreError, match="newer release"):
        Database(tmp_path).load()
    assert database.path.read_bytes() == before


def test_a_file_that_was_deleted_is_written_again_in_full(database, tmp_path):
    database.path.unlink()
    database.save(DEFINITIONS, journal_of(200).since(0))
    (tmp_path / "state.copy.db").unlink()
    definitions, events = Database(tmp_path).load()
    assert (definitions, len(events)) == (DEFINITIONS, 200)


def test_a_token_that_others_could_read_is_replaced(tmp_path):
    (tmp_path / "token").write_text("a-token-that-all-could-read\n")
    (tmp_path / "token").chmod(0o644)
    assert Folder(tmp_path).token == read_token(tmp_path / "token") != "a-token-that-all-could-read"
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["", "short", "two words, both long enough"])
def test_a_bad_token_is_refused(tmp_path, text):
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text(text)
    with pytest.raises(StoreError, match="to get a new"):
        Folder(tmp_path)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig"])
def test_a_token_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "token").write_bytes(" secret \r\n\r\n".encode(encoding))
    assert read_token(tmp_path / "token") == "secret"


def test_a_damaged_event_in_both_files_does_not_cost_the_definitions(database, tmp_path):
    for name in FILES:
        spoil(tmp_path / name, lambda data: data.replace(b'"xid": 150}', b'"xid": 150]'))
    assert replace(Database(tmp_path).load().definitions, lost_state=()) == DEFINITIONS


def test_events_that_reached_only_the_copy_are_kept(database, tmp_path):
    older = (tmp_path / "state.db").read_bytes()
    database.save(DEFINITIONS, journal_of(201).since(0))
    (tmp_path / "state.db").write_bytes(older)
    definitions, events = Database(tmp_path).load()
    assert (definitions.lost_state, events[-1]["seq"]) == ((), 201)


def test_a_stop_on_a_full_disk_is_no_loss(database, tmp_path):
    journal = journal_of(200)
    journal.record(Notice("engine_stopped", "the engine is stopping"))
    with full_disk(), pytest.raises(StoreError):
        database.save(DEFINITIONS, journal.since(0))
    assert Database(tmp_path).load().definitions.lost_state == ()

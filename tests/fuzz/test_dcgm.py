"""Every declared command of DCGM's protocol, varied member by member. FUZZ_SCALE=16 runs more, and FUZZ_SEED others."""

import asyncio
import ctypes
import math
import os
import re
import traceback
from collections import Counter
from random import Random

import pytest

from hostengine.dcgm.declaration import COMMANDS
from hostengine.dcgm.dispatch import answer
from hostengine.dcgm.framing import BODY_BYTES
from hostengine.dcgm.layouts import layout, rows
from hostengine.dcgm.names import NAMES
from hostengine.dcgm.refusals import Refusals
from hostengine.dcgm.session import Session
from hostengine.services import process
from tests.dcgm.client import DcgmClient
from tests.harness import POWER, TEMP
from tests.services.site import Site, dcgm

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SEED = int(os.environ.get("FUZZ_SEED", 0))
CASES = 8 * SCALE  # For each version of a command, as each of the two callers.
PATIENCE_S = 0.3  # Then its client leaves, as from a diagnostic.
ATTACH_AND_DETACH = [(0, 75), (0, 76)]  # They have no members to vary.
UNREAD = ("header", "diagResponse", "statuses")
LOOPBACK = {"address": "127.0.0.1"}
ADMIN = {"uid": 0}

LIKELY = [0, 0, 1, 1, 1, 2, 3, TEMP, POWER, 0x7FFFFFFF]
BLANK = 0x7FFFFFF0
LIKELY_BY_NAME = {
    **dict.fromkeys(["action", "validation", "syncboost", "flags", "startts", "endts"], (0,)),
    **dict.fromkeys(["memclock", "smclock", "eccmode"], (BLANK,)),
    **dict.fromkeys(["validate", "order"], (1,)),
    **dict.fromkeys(["entityid", "gpuid", "computemode", "type"], (0, 1)),
    "entitygroupid": (1, 1, 1, 1, 0, 3, 4),
    "fieldid": (TEMP, TEMP, POWER, 50, 230, 1001),
    "fieldtype": b"iids",
    "val": (BLANK, 200),
}
EXTREME = [-1, 7, 17, 33, 65, 129, 1025, 10**6, BLANK, 0x7FFFFFFE, 2**31, 2**63 - 16, 2**63 - 1, 2**63]
FLOATS = [-1, 1e-300, 1e308, 140737488355328.0, math.inf, -math.inf, math.nan]
TEXTS = [b"", b" ", b"\n", b"\xff\xfe", "é\u202e".encode(), b"%s{0}", b"-1", b"0,0", b"a.b=c;=", b"'\"", b"9" * 30]


class Findings(Refusals):
    def __init__(self):
        super().__init__(Counter())
        self.by_place = {}

    def report_exception(self, caller, command):
        text = traceback.format_exc(limit=-4)
        self.by_place[command, re.findall(r'File ".*', text)[-1]] = f"{command}: {text}"


def members(struct):
    """Each as its holder, its name or index, and its type. Of an array, the first two."""
    if isinstance(struct, ctypes.Array):
        entries = [(index, struct._type_) for index in range(min(2, len(struct)))]
    else:
        entries = [(name, kind) for name, kind in struct._fields_ if name not in UNREAD]
    for key, kind in entries:
        if is_text(kind) or not issubclass(kind, (ctypes.Array, ctypes.Structure, ctypes.Union)):
            yield struct, key, kind
        else:
            yield from members(struct[key] if isinstance(key, int) else getattr(struct, key))


def is_text(kind):
    return issubclass(kind, ctypes.Array) and kind._type_ is ctypes.c_char


def store(holder, key, kind, value):
    if is_text(kind):
        value = value[: kind._length_]
    if not isinstance(key, int):
        setattr(holder, key, value)
    elif is_text(kind):
        holder[key].value = value
    else:
        holder[key] = value


def likely(holder, key, kind, random, ids):
    """A value that lets a request get past the first checks."""
    name = type(holder).__name__
    if key == "version" and (number := re.search(r"_v(\d+)", name)):
        return rows()[name].size | int(number[1]) << 24
    if is_text(kind):
        return random.choice([b"a", b"b"]) if key in ("groupName", "fieldGroupName", "jobId") else b""
    if isinstance(key, int) and len(holder) == 8:  # The power profiles, of which none is supported.
        return 0
    return random.choice(ids.get(str(key).lower(), LIKELY))


def extreme(kind, random):
    if is_text(kind):
        return random.choice([*TEXTS, b"x" * kind._length_, b"x" * (kind._length_ - 1)])
    return random.choice(FLOATS if kind is ctypes.c_double else EXTREME)


def varied(key, command, random, ids):
    message = DcgmClient.message(*key, command.struct, command.version, command.has_buffer)
    places = list(members(message))
    for place in places:
        store(*place, likely(*place, random, ids))
    for holder, name, kind in random.sample(places, min(len(places), random.randint(0, 3))):
        store(holder, name, kind, extreme(kind, random))
    return bytearray(message)


async def ids_for(site, caller, command):
    """By the names of members."""
    names = {str(name).lower() for _, name, _ in members(layout(command.struct, command.has_buffer)())}
    ids = dict(LIKELY_BY_NAME)
    if "groupid" in names:
        attached = [str(gpu.id) for gpu in site.node.inventory.attached]
        ids["groupid"] = [0x7FFFFFFF, await site.group(caller, *attached[:2]), await site.group(caller)]
    if "fieldgroupid" in names:
        ids["fieldgroupid"] = [await site.field_group(caller, f"of {caller.connection.id}")]
    return ids


async def try_command(site, findings, key, command, peer, cases):
    random = Random(f"{SEED} {key} {command.struct} {peer} {cases}")
    while cases:
        caller = dcgm(**peer)
        session = Session(site.services, caller, lambda notification: None, lambda size: None)
        ids = await ids_for(site, caller, command)
        while cases and not caller.connection.is_closed:
            cases -= 1
            body = varied(key, command, random, ids)
            size = len(body)
            task = asyncio.create_task(answer(session, findings, 1, body))
            await asyncio.wait([task], timeout=PATIENCE_S)
            if not task.done():
                caller.connection.close()
            _, reply = await task
            assert size <= len(reply) <= (BODY_BYTES if command.has_buffer else size)
        caller.connection.close()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "CPU_SAMPLE_S", 0.001)
    site = Site(tmp_path)
    site.run(site.start())
    yield site
    site.close()


def test_no_request_ends_in_an_exception_with_the_driver_or_without(site):
    findings = Findings()
    declared = [(key, each) for key in sorted(COMMANDS) for each in COMMANDS[key].values()]
    commands = [(key, each) for key, each in declared if key not in ATTACH_AND_DETACH]
    for key, command in commands:
        for peer in (LOOPBACK, ADMIN):
            site.run(try_command(site, findings, key, command, peer, CASES))
    site.run(site.services.node.detach_driver(site.admin, 0))
    for key, command in commands:
        site.run(try_command(site, findings, key, command, ADMIN, CASES // 4))
    assert not findings.by_place, "\n".join(findings.by_place.values())


def test_each_declared_command_has_a_name_and_its_result_is_signed():
    assert COMMANDS.keys() <= NAMES.keys()
    for command in (each for versions in COMMANDS.values() for each in versions.values() if each.result):
        kind = layout(command.struct, command.has_buffer)
        for name in command.result.split("."):
            kind = dict(kind._fields_)[name]
        assert kind is ctypes.c_int32, command.struct

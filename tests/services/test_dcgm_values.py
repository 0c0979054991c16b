"""What DCGM's commands for values do where a test must look into the engine, or set its clock."""

import time
from types import SimpleNamespace

from hostengine.dcgm.dispatch import answer
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Status
from hostengine.dcgm.values import INT64_BLANK
from hostengine.services import values
from tests.dcgm.client import CORE, DcgmClient
from tests.dcgm.value_client import GPU, entries_in
from tests.harness import TEMP
from tests.services.site import loopback


async def ask(site, message):
    """Returns the entries, and the memory that the command has counted."""
    held = []
    session = Session(site.services, loopback(), None, held.append)
    _, reply = await answer(session, None, 1, bytearray(message))
    return entries_in(bytes(reply[len(bytes(message)) :])), sum(held)


def latest(times):
    message = DcgmClient.message(CORE, 79, "dcgm_core_msg_entities_get_latest_values_v4", 4, True)
    message.ev.entities[:times] = [(GPU, 0)] * times
    message.ev.entitiesCount = times
    message.ev.fieldIdList[0] = TEMP
    message.ev.fieldIdCount = 1
    return message


async def test_a_reply_is_counted_while_it_is_made(site):
    await site.watch(site.admin, fields=[TEMP])
    entries, held = await ask(site, latest(100))
    assert (len(entries), held) == (100, 3200)
    for order in (1, 2):
        message = DcgmClient.message(CORE, 54, "dcgm_core_msg_get_multiple_values_for_field_v2", 2, True)
        message.fv.entityGroupId, message.fv.fieldId, message.fv.order, message.fv.count = GPU, TEMP, order, 1000
        entries, held = await ask(site, message)
        assert held > 32 * len(entries) > 0


async def test_a_stale_value_is_a_blank(site, monkeypatch):
    await site.watch(site.admin, fields=[TEMP])
    (fresh,), _ = await ask(site, latest(1))
    monkeypatch.setattr(values, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    (stale,), _ = await ask(site, latest(1))
    assert (fresh.status, stale.status, stale.value) == (Status.OK, Status.STALE_DATA, INT64_BLANK)

"""Reservations and their queue."""

import asyncio
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from dcgmi_py.locations import RESERVATION_MEMFD
from hostengine.core.errors import Code
from hostengine.modules.reservations import RESERVATIONS, Quota, reservations
from hostengine.services import callers
from hostengine.services.reservations import NewReservation, OwnProcess
from hostengine.services.topology import Selectors
from tests.services.site import USER, refused, rest

ME = os.geteuid()


class Lab:
    """Its users are this process's uid, which is no admin here, and `USER`."""

    def __init__(self, site, spawn):
        self._site, self._spawn = site, spawn

    def process(self, words=("cat",)):
        key = os.urandom(16).hex()
        with open(os.memfd_create(RESERVATION_MEMFD + key)) as memfd:
            child = self._spawn(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memfd.fileno()])
        started = int(Path(f"/proc/{child.pid}/stat").read_text().split()[21])
        return child, OwnProcess(pid=child.pid, started=started, key=key)

    async def reserve(self, caller=None, **request):
        request = request if "entities" in request else {"count": 1} | request
        return await self._site.services.reservations.reserve(caller or rest(uid=ME), NewReservation(**request))

    async def run(self, **request):
        child, process = self.process()
        return child, await self.reserve(process=process, **{"idle": True} | request)

    async def listed(self, caller=None):
        return await self._site.services.reservations.list_reservations(caller or self._site.admin)

    async def select(self, **selectors):
        return (await self._site.services.topology.get_selection(rest(uid=USER), Selectors(**selectors)))["gpus"]

    async def served(self, reservation):
        await self._site.until(lambda: reservation["id"] in self._site.modules.reservations.held)


@pytest.fixture
def lab(site, spawn, monkeypatch):
    monkeypatch.setattr(callers, "is_admin_uid", lambda uid: False)
    return Lab(site, spawn)


def end(*children):
    """They stay zombies, as under a parent that does not wait."""
    for child in children:
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)


async def test_holds_that_come_at_once_get_different_gpus_until_their_time_is_over(site, lab):
    asked = [lab.reserve(rest(uid=USER + number), hold_s=600) for number in range(4)]
    answers = await asyncio.gather(*asked, return_exceptions=True)
    assert sorted(each["gpus"] for each in answers if isinstance(each, dict)) == [[0], [1], [2]]
    with refused(Code.TOO_FEW_GPUS, "GPU 0: it is reserved"):
        await lab.select(count=1)
    await site.services.reservations.end_reservation(site.admin, 2)
    brief = await lab.reserve(hold_s=1)
    await site.until(lambda: brief["id"] not in site.modules.reservations.held)
    assert await lab.select(count=1) == brief["gpus"]


async def test_a_large_request_is_not_overtaken_even_across_a_restart_and_a_detach(site, lab):
    first, _ = await lab.run()
    leaver, _ = await lab.run(count=3, wait_s=600)
    big, large = await lab.run(count=3, wait_s=600)
    _, small = await lab.run(wait_s=600)
    assert (small["place"], "ahead in the queue" in small["reason"]) == (3, True)
    end(leaver)
    assert [each["place"] for each in await lab.listed()] == [None, 1, 2]
    await site.restart_as_if_killed()
    for attempt in (lab.select(count=1), lab.run()):
        with refused(Code.TOO_FEW_GPUS, "ahead in the queue"):
            await attempt
    await site.modules.latch.detach(0, lambda: False)
    end(first)
    assert [each["place"] for each in await lab.listed()] == [1, 2]
    await site.modules.latch.attach(0, lambda: False)
    await lab.served(large)
    assert [each["place"] for each in await lab.listed()] == [None, 1]
    end(big)
    await lab.served(small)


async def test_a_waiter_holds_up_only_those_who_want_its_gpus_and_not_for_a_broken_one(site, lab, monkeypatch):
    await lab.run(entities=["0"])
    await lab.run(entities=["0"], wait_s=600)
    assert await lab.select(count=2) == [1, 2]
    await lab.run(count=3, wait_s=600)
    _, small = await lab.run(wait_s=600)
    await asyncio.to_thread(site.machine.unbind, 2, 30)
    await site.until(lambda: len(site.node.members(0)) == 2 and site.node.supervisor.is_settled)
    monkeypatch.setattr(reservations, "STUCK_S", 0)
    site.modules.reservations._stuck_until.clear()
    await lab.served(small)
    assert [each["place"] for each in await lab.listed()] == [None, 1, 2, None]


async def test_what_can_never_be_met_is_refused_at_once(site, lab):
    site.modules.reservations.quota = Quota(gpus=2)
    for request, reason in [
        ({"count": 3}, "may have 2 GPUs"),
        ({"capability": "99.0"}, "compute capability"),
        ({"min_free_mib": 10**6}, "has only .* MiB"),
        ({"outside": [gpu.uuid for gpu in site.node.members(0)]}, "outside"),
        ({"count": 4, "caller": site.admin}, "4 GPUs are wanted"),
    ]:
        with refused(Code.TOO_FEW_GPUS, f"waiting would not help.*{reason}"):
            await lab.run(wait_s=600, **request)
    with refused(Code.INVALID, "give the process"):
        await lab.reserve(wait_s=600, hold_s=600)
    assert await lab.listed() == []


async def test_nobody_waits_for_a_card_that_was_replaced(site, lab):
    model = site.machine.world.cards[1].model
    await asyncio.to_thread(site.machine.remove, 1, 30)
    site.machine.add(model, 1)
    await site.until(lambda: len(site.node.inventory.gpus) == 4 and site.node.inventory.gpus[1].reason == "replaced")
    for request in ({"count": 4}, {"entities": ["1"]}):
        with refused(Code.TOO_FEW_GPUS, "waiting would not help.*GPU 1: it was replaced"):
            await lab.run(wait_s=600, **request)


async def test_sharers_are_not_promised_the_same_memory(site, lab):
    request = {"entities": ["0"], "idle": False, "shared": True, "min_free_mib": 30_000}
    first, _ = await lab.run(**request)
    _, second = await lab.run(**request, wait_s=600)
    assert "have asked for 30000 MiB" in second["reason"]
    end(first)
    await lab.served(second)
    site.machine.set_value(1, "memory_leaked_mib", 20_000)
    with refused(Code.TOO_FEW_GPUS, "MiB of its memory are free"):
        await lab.select(entities=["1"], min_free_mib=10_000)


async def test_a_quota_limits_a_user_and_holds_up_nobody_else(site, lab):
    site.modules.reservations.quota = Quota(gpus=1, seconds=100)
    _, held = await lab.run()
    assert held["expires"] == pytest.approx(time.time() + 100, abs=60)
    _, waiter = await lab.run(wait_s=600)
    assert "you have 1" in waiter["reason"]
    with refused(Code.LIMIT, "100 s at most"):
        await lab.reserve(rest(uid=USER), hold_s=101)
    await lab.reserve(rest(uid=USER), hold_s=100)
    assert (await lab.reserve(site.admin, hold_s=1000))["state"] == "held"


async def test_only_the_owner_and_an_admin_see_the_names_or_end_it(site, lab):
    child, held = await lab.run()
    (own,), (other,) = await lab.listed(rest(uid=ME)), await lab.listed(rest(uid=USER))
    assert (own["uid"], own["program"], own["pid"]) == (ME, "cat", child.pid)
    assert other == own | {"uid": None, "user": None, "program": None}
    with refused(Code.UNAUTHORIZED, "not yours"):
        await site.services.reservations.end_reservation(rest(uid=USER), held["id"])
    await site.services.reservations.end_reservation(rest(uid=ME), held["id"])
    assert (await lab.listed(), child.poll()) == ([], None)


async def test_the_descriptor_shows_the_process_and_only_the_socket_shows_the_owner(site, lab):
    child, process = lab.process()
    with refused(Code.UNAUTHORIZED, "needs the token"):
        await lab.reserve(rest(address="127.0.0.1"), process=process)
    with refused(Code.NOT_SUPPORTED, "cannot be seen"):
        await lab.reserve(rest(uid=USER), process=process.model_copy(update={"key": "0" * 32}))
    with refused(Code.UNAUTHORIZED, "not yours"):
        await lab.reserve(rest(uid=USER), process=process)
    held = await lab.reserve(process=process.model_copy(update={"pid": 1}))  # As in a container.
    assert (held["pid"], held["uid"]) == (child.pid, ME)
    held = await lab.reserve(rest(callers.TokenCheck.RIGHT, address="127.0.0.1"), process=process)
    assert (held["pid"], held["uid"]) == (child.pid, None)


async def test_it_passes_to_a_child_that_outlives_the_command_and_not_to_a_reused_pid(site, lab):
    forks = "import os; child = os.fork(); child and print(child, flush=True); os.read(0, 1)"
    parent, process = lab.process([sys.executable, "-S", "-c", forks])
    held = await lab.reserve(process=process)
    heir = int(parent.stdout.readline())
    end(parent)
    assert [each["pid"] for each in await lab.listed()] == [heir]
    row = site.modules.reservations.get(held["id"])
    earlier = replace(row, process=replace(row.process, started=row.process.started - 1, key="0" * 32))
    site.node.amend(lambda old: old.with_row(RESERVATIONS, 99, earlier))
    assert [each["id"] for each in await lab.listed()] == [held["id"]]
    parent.stdin.close()
    await site.until(lambda: not site.modules.reservations.held)

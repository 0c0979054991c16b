"""The flight recorder."""

import asyncio
import json
import os
import sys
from math import inf

import pytest

from dcgmi_py.recordings import print_card, print_list, print_recording
from hostengine.core.cache import Series
from hostengine.core.entity import State
from hostengine.core.errors import Code
from hostengine.core.fields import FIELDS, Missing, named
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.hotplug.kernel_log import RecentLine
from hostengine.modules.diagnostics import DiagnosticRequest
from hostengine.modules.recorder import cards
from hostengine.modules.recorder.archive import Archive
from hostengine.modules.recorder.files import CARDS, Files
from hostengine.modules.recorder.recording import LINES, OpenRecording, Snapshot
from hostengine.modules.recorder.tracks import Track
from tests import harness
from tests.services.site import REMOTE, USER, refused, rest
from tests.services.test_tenants import run

TEMP = named("GPU_TEMP")


async def listed(site):
    recorder = site.modules.recorder
    await site.until(lambda: not recorder.archive.has_news and not recorder._is_saving)
    return await site.services.recordings.list_recordings(site.admin)


async def recorded(site, incident):
    def find():
        entries = (heading["entry"] for heading in site.modules.recorder.archive.headings.values())
        return [entry["id"] for entry in entries if any(each["id"] == incident for each in entry["incidents"])]

    await site.until(find)
    return find()[0]


async def test_one_fault_is_one_recording_that_outlasts_a_kill_and_hides_names(site, capsys):
    service = site.services.recordings
    await run(site)
    assert not [each for each in await listed(site) if each["uuid"]]
    card = site.machine.address_of(1)[:-2]
    nobodys = f"NVRM: Xid (PCI:{card}): 13, pid='<unknown>', name=<unknown>, Graphics Exception"
    site.machine.log(nobodys)
    site.machine.log("NVRM: API mismatch: the client 'train' has another version")
    site.machine.log(f"NVRM: Xid (PCI:{card}): 48, pid={os.getppid()}, name=a, train, An uncorrectable error")
    number = await recorded(site, "1:xid_48")
    site.machine.set_fault(1, "lost")
    assert await recorded(site, "1:no_answer") == number
    health = site.modules.health
    await site.until(lambda: any(each.rule == "no_answer" for each in health.incidents.values()))
    await listed(site)
    counts = (await service.get_card(site.admin, "1"))["counts"]
    assert (counts["fault"]["xid_48"], counts["fault"]["no_answer"]) == (1, 1)

    site.least_gpus = 2
    await site.restart_as_if_killed()
    service, health = site.services.recordings, site.modules.health
    health.watch_all("test", True)
    site.engine.refresh()
    await site.until(lambda: any(each.rule == "no_answer" for each in health.incidents.values()))
    [entry] = [each for each in await listed(site) if each["gpu"] == 1]
    assert (entry["id"], entry["state"], entry["injected"]) == (number, "interrupted", False)
    record = await service.get_card(site.admin, entry["uuid"])
    assert record["counts"] == counts
    site.modules.recorder.archive.cards.records[entry["uuid"]]["serial"] = "1650123"  # This model has none.
    assert (await service.get_card(site.admin, "1650123"))["uuid"] == entry["uuid"]

    for caller in (site.admin, rest(uid=USER)):
        recording = await service.get_recording(caller, number)
        assert [each["tenant"]["program"] for each in recording["processes"] if each["pid"]] == ["train"]
        assert "name=a, train" in recording["kernel_lines"][-1]["line"]
    first, *_, last = recording["fields"]["DCGM_FI_DEV_GPU_TEMP"]
    assert first["value"] > 0
    assert (last["value"], last["reason"]) == (None, "lost")
    for caller in (rest(uid=USER + 1), rest(address=REMOTE)):
        hidden = await service.get_recording(caller, number)
        assert "train" not in json.dumps(hidden)
        assert hidden["hidden_processes"]
        assert nobodys in [each["line"] for each in hidden["kernel_lines"]]
        assert "): 48, pid=" in hidden["kernel_lines"][-1]["line"]
    with refused(Code.UNKNOWN_RECORDING):
        await service.get_recording(site.admin, number + 100)

    print_list([entry])
    print_recording(recording, 60)
    print_card(record)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Temperature (C)", "(train), pid", "1 xid_48"))


async def test_a_disk_that_fails_costs_no_recording_once_it_works_again(site):
    recorder = site.modules.recorder
    await listed(site)
    folder = site.folder / "recordings"
    folder.rename(site.folder / "aside")
    folder.touch()
    site.machine.set_fault(0, "lost")  # Nothing watches its health.
    number = await recorded(site, "0:no_answer")
    await site.until(lambda: any(each["kind"] == "recorder_failed" for each in site.engine.journal.since(0)))
    recording = await site.services.recordings.get_recording(site.admin, number)
    assert "cannot write" in recording["error"]
    assert recording["fields"]
    folder.unlink()
    recorder._save_at = 0
    for running in recorder._open.values():
        running.end = 0
    [entry] = [each for each in await listed(site) if each["id"] == number]
    assert (entry["error"], entry["state"]) == (None, "complete")
    (folder / f"{number}.json.gz").write_bytes(b"damaged")
    with refused(Code.STORAGE, "cannot read"):
        await site.services.recordings.get_recording(site.admin, number)

    (folder / CARDS[0]).write_bytes(b"")
    told = []
    archive = Archive(Files(folder), told.append)
    assert len(told) == 2
    assert archive.cards.records[entry["uuid"]]["counts"]["fault"] == {"no_answer": 1}
    assert archive.last_id >= number


async def test_a_card_counts_its_diagnostics_and_resets_but_no_drill(site):
    site.modules.health.watch_all("test", True)
    gpu = site.node.inventory.attached[0]
    site.node.injections[gpu.entity] = {named("ECC_DBE_VOL_TOTAL"): (5, inf), named("ROW_REMAP_FAILURE"): (1, inf)}
    site.engine.refresh()
    headings = site.modules.recorder.archive.headings
    await site.until(lambda: any(each["entry"]["injected"] for each in headings.values()))
    site.node.injections.clear()
    counts = site.modules.recorder.archive.cards.records[gpu.uuid]["counts"]
    await site.modules.diagnostics.start(DiagnosticRequest(1), ["0"], None)
    await site.until(lambda: counts["diagnostic"])
    await site.modules.resets.reset([gpu.entity.key], 60)
    await site.until(lambda: counts["reset"])
    assert (sum(counts["diagnostic"].values()), counts["reset"], counts["fault"]) == (1, {"done": 1}, {})


def test_a_storm_of_warnings_pushes_out_no_failure(tmp_path):
    archive = Archive(Files(tmp_path), print)
    archive.limit_mb = 1
    contents = {"noise": os.urandom(200_000).hex()}
    for number in range(1, 9):
        entry = {"id": number, "injected": number == 8, "severity": "failure" if number in (1, 8) else "warning"}
        heading = {"entry": entry, "keys": []}
        archive.put(heading, Snapshot(heading, lambda: contents))
        asyncio.run(archive.save())
    assert list(archive.headings) == [1, 5, 6, 7]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10**6


@pytest.mark.skipif(not harness.can_unshare("-rm"), reason="needs a private mount namespace")
def test_on_a_full_disk_warnings_make_way_for_failures(tmp_path):
    words = ["unshare", "-rm", sys.executable, "-m", "tests.services.full_disk", tmp_path]
    assert json.loads(harness.run(words, cwd=harness.PROJECT).stdout) == {"stored": [1, 4, 5, 6], "waiting": [7]}


def test_a_flood_of_kernel_lines_pushes_out_no_xid():
    def log(first):
        for text in (first, *["NVRM: Xid (PCI:3b): 13, pid=7"] * LINES, *["NVRM: Assertion failed"] * LINES):
            recent.append(RecentLine(len(recent), 0, text, "Xid" in text, None, None))
        recording.take_lines(recent)

    recent = []
    incident = {"id": "0:xid_48", "time": 0, "severity": "failure", "message": ""}
    recording = OpenRecording(1, incident, False, None, None, 0)
    faults = [f"NVRM: Xid (PCI:3b): {code}, pid=7" for code in (48, 119, 79)]
    for fault in faults:
        log(fault)
    kept = [each["line"] for each in recording.snapshot([], 0).contents()["kernel_lines"]]
    assert [line for line in kept if line in faults] == faults
    assert len(kept) < 3 * LINES


def test_a_cards_counts_outlast_its_history():
    kept = cards.Cards([])
    for bus_id in "aab":
        kept.seen("GPU-1", "123", None, {"host": "node", "pci_bus_id": bus_id, "since": 0})
    for time, name in enumerate(["rare", *["common"] * 99]):
        kept.add("GPU-1", {"time": time, "kind": "fault", "name": name, "message": "", "recording": None})
    record = kept.records["GPU-1"]
    assert record["counts"]["fault"] == {"rare": 1, "common": 99}
    assert (len(record["history"]), record["history"][0]["name"]) == (cards.EVENTS, "rare")
    assert [slot["pci_bus_id"] for slot in record["slots"]] == ["a", "b"]


def test_a_missing_value_is_a_gap_and_old_samples_go():
    track = Track(Gpu(0, Binding("a", 1)))
    series = Series(FIELDS[TEMP])
    for time, value in enumerate([40, Missing.FAILED, Missing.FAILED, 0, 42]):
        series.record(time, value)
        track.copy_from({TEMP: series}, State.OK, time)
    track.copy_from({}, State.DETACHED, 5)
    track.drop_before(1)
    shown = [(each["time"], each["value"], each.get("reason")) for each in track.fields[TEMP].view(TEMP, 0)]
    assert shown == [(1, None, "failed"), (3, 0, None), (4, 42, None), (5, None, "detached")]

"""Each limit on what the engine keeps, with one more than fits: what stays, and what goes."""

import asyncio
import sys
from math import inf
from unittest.mock import Mock

import pytest

from dcgmi_py import remote
from dcgmi_py.errors import Unreachable
from dcgmi_py.slurm import reason
from hostengine.collectors.checks import results
from hostengine.core import definitions, limits, tenant
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.tenant import Tenant
from hostengine.daemon import logs
from hostengine.export import arrivals
from hostengine.modules.jobs import judge, recorder, retention, tally
from hostengine.modules.jobs.stored import GpuStats, Job
from hostengine.modules.ledger import accounts
from hostengine.modules.recorder import archive, cards, recording, tracks
from hostengine.modules.recorder.files import Files
from hostengine.modules.repair import repairs
from hostengine.modules.tenants import history
from hostengine.programs import runner
from hostengine.programs.check_runner import Outcome
from hostengine.schedulers.kubernetes import conditions, node
from hostengine.workflows import stored
from tests.core.bench import Bench, uuid
from tests.core.test_recorder import JobBench
from tests.harness import run


def kubernetes_reason(text):
    return node.Node({"metadata": {}}, 0).patch_to_drain(text, True)["metadata"]["annotations"][node.REASON]


def kubernetes_message(text):
    return conditions._condition("a", [Mock(rule="a", message=text)], node.Node({"metadata": {}}, 0), "")["message"]


def one_more(limit):
    return list(range(limit + 1))


@pytest.mark.parametrize(
    ("limit", "shorten"),
    [
        (reason.MAX_TEXT_BYTES, reason.plain),
        (accounts.NAME_BYTES, accounts.stored_name),
        (results.MESSAGE_CHARACTERS, lambda text: results.of_outcome(Outcome(runner.EXITED, 0, text), 0).message),
        (node.LONGEST_REASON, kubernetes_reason),
        (conditions.LONGEST_MESSAGE, kubernetes_message),
    ],
)
def test_a_text_is_cut(limit, shorten):
    assert shorten("x" * limit) == "x" * limit
    assert len(shorten("x" * (limit + 1))) == limit


@pytest.mark.parametrize(("limit", "is_process"), [(limits.JOBS, False), (limits.PROCESSES, True)])
def test_the_record_that_ended_first_goes(limit, is_process):
    jobs = [Job(str(each), 0, 0, end=each + 1, pid=each + 1 if is_process else None) for each in one_more(limit)]
    assert list(retention.within_limits({job.key: job for job in jobs}).values()) == jobs[1:]


def test_a_job_lists_its_first_gaps_and_counts_all():
    stats = GpuStats(0)
    for each in one_more(tally.MAX_GAPS):
        tally.add_gap(stats, each, each + 1, "lost")
    assert (len(stats.gaps), stats.gaps[0].start, stats.gap_s) == (tally.MAX_GAPS, 0, tally.MAX_GAPS + 1)


def test_a_job_lists_its_first_xids_and_findings():
    bench = JobBench()
    for each in one_more(recorder.MAX_FIRST_XIDS):
        bench.recorder.count_xid(uuid(0), 13, bench.now + each)
    stats = bench.recorder.gpus[uuid(0)]
    assert (len(stats.first_xids), stats.xids[13]) == (recorder.MAX_FIRST_XIDS, recorder.MAX_FIRST_XIDS + 1)
    for each in one_more(judge.MAX_FINDINGS):
        bench.recorder.judge.add_fault(uuid(0), f"xid_{each}", "", bench.now)
    assert len(bench.recorder.snapshot().findings) == judge.MAX_FINDINGS


@pytest.mark.parametrize("more", [0, 1])
def test_a_job_says_that_it_had_more_processes_than_it_lists(more):
    processes = tuple(NvmlProcess(pid + 1, 2**20, 1, 1) for pid in range(tally.PROCESS_LIMIT + more))
    stats = JobBench().sample({PROCESSES.id: processes}, after_s=2).recorder.snapshot().gpus[uuid(0)]
    assert (len(stats.processes), stats.has_more_processes) == (tally.PROCESS_LIMIT, bool(more))


def test_a_workflow_keeps_its_latest_steps():
    workflow = stored.Workflow(1, None, 0, ())
    for each in one_more(stored.KEPT_STEPS):
        workflow = workflow.with_next(stored.Step("wait", each, ""))
    assert [step.started for step in workflow.steps] == one_more(stored.KEPT_STEPS)[1:]


def test_a_repair_keeps_its_first_faults():
    faults = [Mock(signature=each, is_effect=False) for each in one_more(repairs.KEPT_FAULTS)]
    assert list(repairs._merged(tuple(faults[:-1]), faults[-1:])) == faults[:-1]


def test_a_group_lists_its_latest_former_members():
    members = tuple(map(str, one_more(definitions.MAX_REMOVED)))
    assert definitions.Group(2, "a", members).without(members).removed == members[1:]


def test_a_second_program_of_one_user_is_the_first_to_go_unnamed():
    users = [Tenant(uid, program="train") for uid in range(tenant.NAMED)]
    assert list(tenant.to_name([users[0], users[0]._replace(program="eval"), *users[1:]])) == users


def test_the_tenant_that_left_first_is_forgotten():
    stays = history.History()
    tenants = [Tenant(uid) for uid in one_more(history.LIMIT)]
    for each in tenants:
        stays.note("gpu", [history.Presence(each, None)], 0)
    stays.note("gpu", [], 0)
    assert stays.between("gpu", 0, 0) == tenants[1:]


def put_recordings(kept, numbers):
    for number in numbers:
        heading = {"entry": {"id": number, "injected": False, "severity": "warning"}, "keys": []}
        kept.put(heading, recording.Snapshot(heading, dict))


def test_the_oldest_recording_that_waits_for_the_disk_goes(tmp_path):
    kept = archive.Archive(Files(tmp_path), print)
    put_recordings(kept, one_more(archive.MAX_UNSAVED))
    assert list(kept.headings) == one_more(archive.MAX_UNSAVED)[1:]


def test_the_oldest_recording_goes_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_RECORDINGS", 3)
    kept = archive.Archive(Files(tmp_path), print)
    for number in one_more(3):
        put_recordings(kept, [number])
        asyncio.run(kept.save())
    assert sorted(file.name for file in tmp_path.iterdir()) == ["1.json.gz", "2.json.gz", "3.json.gz"]


def test_a_recording_has_its_first_processes():
    stays = [tracks.Stay(pid, Tenant(), pid, pid) for pid in one_more(recording.MAX_PROCESSES)]
    incident = {"id": "node:a", "time": 0, "severity": "failure", "message": ""}
    snapshot = recording.OpenRecording(1, incident, False, None, None, 0).snapshot([Mock(stays=stays)], 0)
    assert [each["pid"] for each in snapshot.contents()["processes"]] == one_more(recording.MAX_PROCESSES)[:-1]


def slot(bus_id):
    return {"host": "node", "pci_bus_id": bus_id, "since": 0}


def test_the_oldest_record_of_a_card_that_is_gone_goes():
    kept = cards.Cards([])
    for each in one_more(cards.MAX_CARDS):
        kept.seen(each, None, None, slot("a"))
    kept.drop_oldest(present=[0])
    assert list(kept.records) == [0, *one_more(cards.MAX_CARDS)[2:]]


def test_a_card_keeps_its_latest_slots_and_counts_further_names_together():
    kept = cards.Cards([])
    for each in one_more(cards.SLOTS):
        kept.seen("GPU-1", None, None, slot(each))
    for each in one_more(cards.NAMES):
        kept.add("GPU-1", {"time": each, "kind": "fault", "name": each, "message": "", "recording": None})
    record = kept.records["GPU-1"]
    assert [each["pci_bus_id"] for each in record["slots"]] == one_more(cards.SLOTS)[1:]
    assert list(record["counts"]["fault"]) == [*range(cards.NAMES), "other"]


def test_a_login_may_print_only_so_much_before_the_greeting():
    def connect(printed):
        script = f"head -c {printed} /dev/zero; printf %s '{remote.GREETING.decode()}'; exec cat"
        remote.Tunnel(["sh", "-c", script]).await_greeting("node", 60)

    connect(remote.BANNER_BYTES - len(remote.GREETING))
    with pytest.raises(Unreachable, match="did not start there"):
        connect(remote.BANNER_BYTES + 4096)  # It is read in pieces of that size.


def test_the_recorder_forgets_the_process_that_ended_first():
    track = tracks.Track(Gpu(0, Binding("a", 1)))
    tenants = [Tenant(uid) for uid in one_more(tracks.MAX_STAYS)]
    track.add_passing(tenants, 0)
    assert [stay.tenant for stay in track.stays] == tenants[1:]


def test_one_arrival_too_many_is_not_remembered():
    noted = arrivals.Arrivals(Bench(gpus=1).node, "job")
    noted.note([(each,) for each in one_more(arrivals.LIMIT)], 5)
    assert (noted.of((arrivals.LIMIT - 1,)), noted.of((arrivals.LIMIT,))) == (5, inf)


def test_a_stalled_log_loses_its_latest_lines():
    script = f"""
import logging
from hostengine.daemon import logs
listener = logs.start_logging(False, False, False)
listener.stop()
for number in range({logs.BACKLOG + 1}):
    logging.warning(number)
print(listener.queue.qsize(), listener.queue.queue[-1].msg.split()[-1])
"""
    assert run([sys.executable, "-c", script]).stdout.split() == [str(logs.BACKLOG), str(logs.BACKLOG - 1)]

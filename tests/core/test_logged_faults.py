"""XIDs and the kernel's other errors, as incidents."""

import pytest

from hostengine.core.fields import XID, Missing
from hostengine.core.kernel_lines import LogAccess
from hostengine.core.plan import LiveWatch
from hostengine.modules.health.documents import FAULTS
from hostengine.rules import gpu as rules
from tests.core.health_bench import HealthBench

OLD_DRIVER = {rules.RECOVERY: Missing.NOT_SUPPORTED}
WATCH = LiveWatch((XID.id,), 1)
UVM = "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."

# NVIDIA's catalogue, by immediate action.
RESTART_APP = [8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89]
RESTART_APP += [*range(96, 106), *range(126, 136), 139]
IGNORE = [14, 37, 38, 43, 44, 66, 67, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161]
RESET_OR_WORSE = [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]


@pytest.fixture
def bench():
    return HealthBench().run(3)


def shown(bench, gpu=1):
    if WATCH not in bench.node.live:
        bench.node.live.append(WATCH)
        bench.step()
    return bench.node.latest(bench.gpus[gpu].entity, XID.id, bench.now)


@pytest.mark.parametrize(
    ("codes", "severity"),
    [
        ([*RESTART_APP, *IGNORE, 45, 162, 174], None),
        ([63, 92, 94, 1, 61, 78, 142, 163, 9999], "warning"),
        ([*RESET_OR_WORSE, 167, 171, 172, 173], "failure"),
    ],
)
def test_each_xid_weighs_as_the_catalogue_says(bench, codes, severity):
    for code in codes:
        bench.xid(0, code)
    assert bench.found == {f"0:xid_{code}": severity for code in codes if severity}
    assert len(bench.notices("xid")) == len(codes)


def test_an_applications_xid_raises_nothing_and_a_warning_lasts_an_hour(bench):
    for code in (13, 31, 43, 45, 63, 9999):
        bench.xid(0, code)
    assert bench.found == {"0:xid_63": "warning", "0:xid_9999": "warning"}
    bench.now += 3590
    assert len(bench.run(5).found) == 2
    assert (bench.run(10).found, bench.node.definitions.rows(FAULTS)) == ({}, {})


def test_an_xid_during_a_requested_detach_shows_at_the_attach(bench):
    bench.set({rules.RECOVERY: Missing.NOT_SUPPORTED}).latch().restart().xid(1, 119, "kernel_log")
    assert bench.run(1).found == {}
    assert bench.latch(None).run(3).found == {"1:xid_119": "failure"}


def test_an_xid_and_its_acknowledgement_stay_with_a_gpu_that_has_no_uuid_for_a_while(bench):
    bench.cards[1].fault = "lost"
    bench.restart().xid(1, 119, "kernel_log")
    bench.acknowledge("1:xid_119")
    bench.cards[1].fault = None
    assert [incident["id"] for incident in bench.run(15).report()["acknowledged"]] == ["1:xid_119"]


def test_an_nvlink_5_xid_is_as_bad_as_its_line_says_whatever_the_program_is_called(bench):
    bench.log("NVRM: Xid (PCI:{0}): 145, pid=7, name=a, Fatal b, RLW_REMAP Nonfatal XC0 i0 Link 00")
    bench.log("NVRM: Xid (PCI:{1}): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 08")
    bench.log("NVRM: Xid (PCI:{1}): 149, NETIR_BER_EVENT Nonfatal XC0 i0 Link 08")
    assert bench.found == {"0:xid_145": "warning", "1:xid_149": "failure"}


def test_a_line_that_comes_after_nvmls_word_still_counts_once(bench):
    bench.xid(1, 149)
    bench.run(3).log("NVRM: Xid (PCI:{1}): 149, pid=7, name=train, NETIR_LINK_EVT Fatal XC0 i0 Link 08")
    (incident,) = bench.report()["incidents"]
    assert (incident["severity"], incident["evidence"]["count"]) == ("failure", 1)
    ((old, new),) = bench.node.xids.revisions
    assert [old] == bench.notices("xid")
    assert (new.data["pid"], new.data["program"], new.data["action"]) == (7, "train", "reset_gpu")


def test_xid_154_follows_the_recovery_that_it_names(bench):
    def change(to):
        return bench.log("NVRM: Xid (PCI:{1}): 154, GPU recovery action changed from 0x0 (None) to " + to).found

    assert change("0x3 (Drain P2P)") == {"1:xid_154": "warning"}
    assert change("0x2 (Node Reboot Required)") == {"1:xid_154": "failure"}
    assert "reboot" in bench.report()["incidents"][0]["action"]
    assert bench.notices("xid")[-1].data["recovery_action"] == "Node Reboot Required"
    assert change("0x0 (None)") == {}


def test_xid_45_is_as_bad_as_its_cause(bench):
    bench.log("NVRM: Xid (PCI:{0}): 45, pid=7, name=x, Ch 00000008 caused by previous Xid 31")
    for _ in range(2):
        bench.log("NVRM: Xid (PCI:{1}): 45, pid=7, name=x, Ch 00000008 caused by previous Xid 62")
    assert bench.found == {"1:xid_62": "failure"}
    assert [notice.data["action"] for notice in bench.notices("xid")] == ["restart_application", *["reset_gpu"] * 2]


@pytest.mark.parametrize(("codes", "found"), [((163, 162), {}), ((163, 162, 163), {"1:xid_163": "warning"})])
def test_xid_162_ends_the_163_before_it_also_within_one_poll(bench, monkeypatch, codes, found):
    with monkeypatch.context() as patch:
        patch.setattr(bench, "step", lambda: None)
        for code in codes:
            bench.xid(1, code)
    assert bench.run(1).found == found


@pytest.mark.parametrize(
    ("codes", "gravest"),
    [((62, 45), 62), ((31, 45), 31), ((48, 171, 63, 154, 13), 48), ((63, 13), 63), ((13, 31), 31), ((45,), 45)],
)
def test_the_gauge_starts_at_zero_and_no_xid_hides_a_graver_one(bench, codes, gravest):
    assert shown(bench) == 0
    for code in codes:
        bench.run(1).xid(1, code)
    assert (shown(bench), shown(bench, gpu=0)) == (gravest, 0)


def test_an_xid_that_stands_is_not_zero_after_a_restart(bench):
    bench.xid(1, 48)
    assert (shown(bench.restart()), bench.node.xids.counts) == (48, {(bench.gpus[1], 48): 1})
    assert shown(bench.rebind()) == 0


def test_the_gauge_is_no_zero_where_no_xid_could_be_heard(bench):
    assert shown(bench) == 0
    bench.node.cache.record(bench.gpus[1].entity, bench.now, {XID.id: Missing.NOT_SUPPORTED})
    assert shown(bench) == 0
    bench.node.on_log_entry(LogAccess("no such file"), bench.now)
    assert shown(bench) is Missing.NOT_SUPPORTED


@pytest.mark.parametrize("values", [OLD_DRIVER, {rules.RECOVERY: 0}, {rules.RECOVERY: 3}])
def test_only_a_repair_clears_a_fatal_xid(bench, values):
    bench.set(values).xid(1, 95)
    bench.run(2).latch().latch(None).run(3).restart()
    assert bench.set({rules.RECOVERY: 0}).found == {"1:xid_95": "failure"}
    bench.bind(1)  # Rebound while no engine ran.
    assert bench.restart().found == {}


def test_a_reset_shows_in_that_the_driver_stops_asking_for_one():
    bench = HealthBench(systems=()).run(3)
    bench.set({rules.RECOVERY: 1}).xid(1, 95)
    bench.run(2).latch().set({rules.RECOVERY: 0}).latch(None)
    assert bench.run(3).health.incidents == {}


def test_an_xid_from_long_before_the_first_start_is_said_to_be_old():
    bench = HealthBench(values=OLD_DRIVER)
    bench.poll()
    bench.log("NVRM: Xid (PCI:{0}): 119, Timeout", age_s=60).log("NVRM: Xid (PCI:{1}): 119, Timeout", age_s=86_400)
    assert bench.run(3).restart().found == {"0:xid_119": "failure", "1:xid_119": "warning"}
    assert "old evidence, from 24 hours before" in bench.health.find("1:xid_119").message
    assert bench.log("NVRM: Xid (PCI:{1}): 119, Timeout").found["1:xid_119"] == "failure"


def test_an_xid_between_two_engines_is_a_failure(bench):
    bench.set(OLD_DRIVER).restart()
    bench.log("NVRM: Xid (PCI:{0}): 109, Timeout", age_s=30).log("NVRM: Xid (PCI:{1}): 119, Timeout", age_s=86_400)
    assert bench.found == {"0:xid_109": "failure", "1:xid_119": "failure"}


def test_a_fatal_line_fails_the_node_and_every_gpu_until_a_reboot(bench):
    bench.log(UVM).log(UVM)
    assert [notice.data["line"] for notice in bench.notices("kernel_error")] == [UVM]
    assert bench.rebind().latch().latch(None).restart().found == {"node:driver_fatal": "failure"}
    fresh = {field: bench.cards[0].read(field) for field in bench.health.examiner.fields}
    assert UVM in bench.health.examinations.objections(bench.gpus[0].entity, fresh, bench.now)[0].message
    assert bench.restart(boot_id="next").found == {}


def test_a_gpu_that_falls_off_the_bus_fails_once_with_or_without_an_xid(bench):
    bench.log("NVRM: Xid (PCI:{0}): 79, GPU has fallen off the bus.")
    bench.log("NVRM: GPU {0}.0: GPU has fallen off the bus.").log("NVRM: GPU {1}.0: GPU has fallen off the bus.")
    assert bench.found == {"0:xid_79": "failure", "1:off_the_bus": "failure"}
    assert bench.rebind().found == {"0:xid_79": "failure"}


def test_a_repeat_that_may_be_over_leaves_a_standing_failure_as_it_is(bench):
    bench.xid(1, 119)
    bench.latch().run(2).xid(1, 119, "kernel_log")
    assert bench.latch(None).run(8).found == {"1:xid_119": "failure"}


def test_an_acknowledgement_outlasts_a_requested_detach(bench):
    bench.xid(1, 119)
    bench.acknowledge("1:xid_119")
    report = bench.latch().run(3).latch(None).run(8).report()
    assert (report["overall"], [each["id"] for each in report["acknowledged"]]) == ("healthy", ["1:xid_119"])


def test_firmware_that_falls_silent_again_after_a_reset_is_a_failure_again(bench):
    line = "NVRM: Rate limiting GSP RPC error prints for GPU at PCI:{1} (printing 1 of every 30)."
    assert bench.log(line).set({rules.RECOVERY: 1}).found["1:gsp_silent"] == "failure"
    assert bench.set({rules.RECOVERY: 0}).found == {}
    assert bench.log(line).found == {"1:gsp_silent": "failure"}


def test_a_fatal_xid_is_journalled_after_a_burst_of_harmless_ones_and_so_is_what_it_caused(bench):
    for _ in range(11):
        bench.log("NVRM: Xid (PCI:{1}): 149, NETIR_BER_EVENT Nonfatal XC0 i0 Link 08")
    bench.log("NVRM: Xid (PCI:{1}): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 08")
    bench.log("NVRM: Xid (PCI:{1}): 45, pid=7, name=a, channel 0x1 caused by previous Xid 149")
    assert [(n.data["xid"], n.data["action"]) for n in bench.notices("xid")[-2:]] == [
        (149, "reset_gpu"),
        (45, "reset_gpu"),
    ]

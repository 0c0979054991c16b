"""Job and process statistics, and profiling, over DCGM's protocol."""

import os

import pytest

from hostengine.dcgm.job_figures import write_figures
from hostengine.dcgm.layouts import layout, version_word
from hostengine.dcgm.values import FP64_BLANK, INT32_BLANK, INT64_BLANK
from tests.dcgm.client import CORE, DcgmClient
from tests.dcgm.engines import two_h100s
from tests.harness import until

START, STOP, GET, REMOVE, REMOVE_ALL = range(17, 22)
BADPARAM, NOT_CONFIGURED, NO_DATA, NO_PERMISSION, DUPLICATE_KEY, PROFILING_NOT_SUPPORTED = -1, -5, -14, -17, -26, -36
ALL_GPUS, PROFILING = 0x7FFFFFFF, 8


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("j")
    with two_h100s(folder) as engine:
        yield engine


@pytest.fixture
def admin(node):
    with DcgmClient(node.socket) as client:
        yield client


@pytest.fixture
def local(node):
    with DcgmClient(node.address) as client:
        yield client


def order(client, subcommand, job=b"", group=ALL_GPUS):
    message = client.message(CORE, subcommand, "dcgm_core_msg_job_cmd_v1", 1)
    message.jc = (group, job)
    return client.ask(message) or message.jc.cmdRet


def stats(client, job):
    message = client.message(CORE, GET, "dcgm_core_msg_job_get_stats_v1", 1)
    message.jc.jobId = job
    message.jc.jobStats.version = version_word("dcgmJobInfo_v3", 3)
    return client.ask(message) or message.jc.cmdRet, message.jc.jobStats


def process(client, pid, group=ALL_GPUS):
    message = client.message(CORE, 41, "dcgm_core_msg_pid_get_info_v1", 1)
    message.info = (group, (version_word("dcgmPidInfo_v2", 2), pid))
    return client.ask(message) or message.info.cmdRet, message.info.pidInfo


def metric_groups(client, gpu):
    message = client.message(CORE, 51, "dcgm_core_msg_get_metric_groups_v1", 1)
    message.metricGroups.gpuId = gpu
    status = client.ask(message)
    groups = message.metricGroups.metricGroups[: message.metricGroups.numMetricGroups]
    return status, [field for group in groups for field in group.fieldIds[: group.numFieldIds]]


def set_paused(client, is_paused):
    message = client.message(PROFILING, 4, "dcgm_core_msg_pause_resume_v1", 1)
    message.pause = is_paused
    return client.ask(message)


def test_a_job_of_loopback_outlasts_its_connection_and_has_rests_figures(node, local, admin):
    with DcgmClient(node.address) as prolog:
        assert order(prolog, START, b"7") == 0
    node.machine.raise_xid(1, 13)
    with node.machine.job(1):
        until(lambda: node.client.job("7")["summary"]["process_count"], 1)
    until(lambda: node.client.job("7")["summary"]["xids"])
    assert order(local, STOP, b"7") == 0
    job = node.client.job("7")
    status, answer = stats(admin, b"7")
    assert (status, answer.numGpus, [gpu.gpuId for gpu in answer.gpus[:2]]) == (0, 2, [0, 1])
    summary = answer.summary
    assert summary.energyConsumed == round(1000 * job["summary"]["energy_j"])
    assert summary.endTime - summary.startTime == pytest.approx(1e6 * job["duration_s"], abs=2)
    assert answer.gpus[1].powerUsage.maxValue == job["gpus"][1]["figures"]["gauges"]["power_w"]["max"]
    assert [part.numXidCriticalErrors for part in (summary, *answer.gpus[:2])] == [1, 0, 1]
    assert (summary.numComputePids, summary.computePidInfo[0].pid) == (1, os.getpid())

    _, hidden = stats(local, b"7")
    assert (hidden.summary.numComputePids, hidden.summary.computePidInfo[0].pid) == (1, INT32_BLANK + 3)
    assert hidden.gpus[1].computePidInfo[0].pid == INT32_BLANK + 3
    assert order(local, REMOVE, b"7") == 0
    assert stats(local, b"7")[0] == NO_DATA


def test_loopback_cannot_touch_an_admins_job_or_read_a_users(node, local, admin):
    node.client.start_job("theirs", user=1000)
    assert order(local, START, b"mine") == 0
    assert order(local, START, b"theirs") == DUPLICATE_KEY
    assert [order(local, subcommand, b"theirs") for subcommand in (STOP, REMOVE)] == [NO_PERMISSION] * 2
    assert stats(local, b"theirs")[0] == NO_PERMISSION
    assert order(local, REMOVE_ALL) == 0
    assert [job["id"] for job in node.client.jobs()] == ["theirs"]
    assert order(admin, REMOVE_ALL) == 0
    assert node.client.jobs() == []


def test_bad_ids(local):
    assert [order(local, START, job) for job in (b"", b"x" * 64, b"\xff", b"a\nb")] == [BADPARAM] * 4
    assert order(local, START, b"8", group=99) == NOT_CONFIGURED
    assert order(local, STOP, b"8") == NO_DATA


def test_a_process_is_shown_to_admins_only_and_within_the_group(node, local, admin):
    other = node.client.create_group("other", [0])["id"]
    node.client.watch_processes(0)
    with node.machine.job(1):
        until(lambda: process(admin, os.getpid())[0], 0)
        _, answer = process(admin, os.getpid())
    assert (answer.numGpus, answer.gpus[0].gpuId, answer.summary.endTime) == (1, 1, 0)
    assert (answer.summary.processUtilization.pid, answer.summary.numOtherComputePids) == (os.getpid(), 0)
    assert 0 < answer.summary.maxGpuMemoryUsed < INT64_BLANK
    until(lambda: process(admin, os.getpid())[1].summary.endTime > 0)
    assert process(admin, os.getpid(), other)[0] == NO_DATA
    assert process(admin, 77, group=99)[0] == NOT_CONFIGURED
    assert process(local, os.getpid())[0] == NO_PERMISSION


def test_missing_figures_are_blanks_and_counts_stay_within_their_arrays(node):
    node.client.start_job("blank")
    job = node.client.job("blank")
    node.client.delete_job("blank")
    figures = job["summary"] | {"energy_j": None, "health": None, "xids": {"13": 500}}
    for kind in ("gauges", "errors", "throttled_percent"):
        figures[kind] = dict.fromkeys(figures[kind])
    figures["errors"]["single_bit_ecc"] = 2**40
    figures["missing"] = {"double_bit_ecc": "not_supported"}
    info = layout("dcgmGpuUsageInfo_t")()
    write_figures(info, job, figures, [{"time": 5, "xid": 13}])
    assert {info.energyConsumed, info.maxGpuMemoryUsed, info.powerViolationTime, info.pcieReplays} == {INT64_BLANK}
    assert (info.powerUsage.average, info.smClock.maxValue, info.overallHealth) == (FP64_BLANK, *[INT32_BLANK] * 2)
    assert (info.eccSingleBit, info.eccDoubleBit) == (INT32_BLANK - 1, INT32_BLANK + 2)
    assert list(info.xidCriticalErrorsTs[: info.numXidCriticalErrors]) == [5_000_000] * 10

    write_figures(info, job, figures | {"health": {"memory": "failure", "power": "warning"}}, [])
    assert (info.overallHealth, info.incidentCount, info.systems[0].system, info.systems[1].health) == (20, 2, 0x10, 10)


def test_the_metric_groups_are_rests_and_stay_listed_in_a_pause(node, local, admin):
    status, fields = metric_groups(local, 0)
    assert (status, fields) == (0, node.send("GET", "/v1/gpus/0/profiling").json()["fields"])
    assert metric_groups(local, 9)[0] == BADPARAM
    assert set_paused(local, True) == NO_PERMISSION
    assert set_paused(admin, True) == 0
    assert node.send("GET", "/v1/profiling").json()["paused"]
    assert set(metric_groups(local, 0)[1]) >= set(fields)
    assert set_paused(admin, False) == 0
    assert not node.send("GET", "/v1/profiling").json()["paused"]


def test_a_gpu_without_gpm_has_no_metric_groups(engine):
    with DcgmClient(engine.address) as client:
        assert metric_groups(client, 0) == (PROFILING_NOT_SUPPORTED, [])

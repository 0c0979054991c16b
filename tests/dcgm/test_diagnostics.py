"""Diagnostics over DCGM's protocol, with real workers on simulated GPUs."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from hostengine.dcgm.commands import diagnostics
from hostengine.dcgm.diagnostics import by_test
from hostengine.dcgm.framing import Kind, frame
from hostengine.dcgm.layouts import layout, version_word
from hostengine.dcgm.session import Session
from hostengine.modules.diagnostics.findings import finding
from hostengine.services import Caller, Connection, WireProtocol
from tests.dcgm.client import CORE, DcgmClient
from tests.dcgm.engines import two_h100s
from tests.harness import until

DIAG = 7
PASS, FAIL, NOT_RUN = 0, 3, 4
BADPARAM, TIMEOUT, NO_DATA, NO_PERMISSION, NO_AVAILABLE_TEST, STOPPED = -1, -11, -14, -17, -58, -66
ALL_GPUS, NO_GROUP, SYSTEM_ERROR = 0x7FFFFFFF, 0x7FFFFFFA, 0x70
TRUSTED = "127.0.0.9"
ENDLESS = {"tests": ["diagnostic"], "parameters": ["diagnostic.test_duration=3600"], "entityIds": b"0"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Two H100s, of which GPU 1 has failed to remap a row."""
    folder = tmp_path_factory.mktemp("d")
    with two_h100s(folder, "--dcgm-allow-changes", TRUSTED, faults=[(1, "remap_failed", 1)]) as engine:
        yield engine


@pytest.fixture
def admin(node):
    with DcgmClient(node.socket) as client:
        yield client


def request(version=12, tests=(), parameters=(), **members):
    message = DcgmClient.message(DIAG, 1, f"dcgm_diag_msg_run_v{version}", version)
    for name, value in ({"validate": 0 if tests else 1, "groupId": ALL_GPUS} | members).items():
        assert hasattr(message.runDiag, name)
        setattr(message.runDiag, name, value)
    for array, texts in ((message.runDiag.testNames, tests), (message.runDiag.testParms, parameters)):
        for slot, text in zip(array, texts, strict=False):
            slot.value = text.encode()
    return message


def run(client, **options):
    message = request(**options)
    return client.ask(message), message.diagResponse


def results(response):
    return {
        (test.name.decode(), response.results[index].entity.entityId): response.results[index].result
        for test in response.tests[: response.numTests]
        for index in test.resultIndices[: test.numResults]
    }


def errors(response):
    return [
        (response.errors[index].entity.entityId, response.errors[index].code)
        for test in response.tests[: response.numTests]
        for index in test.errorIndices[: test.numErrors]
    ]


def system_error(response):
    (error,) = response.errors[: response.numErrors]
    assert error.testId == SYSTEM_ERROR
    return error.msg.decode()


def begin(node, client, **options):
    """Sends a run without waiting for its reply, and returns its id."""
    before = len(node.client.diagnostics())
    client.socket.sendall(frame(1000, Kind.COMMAND, 0, bytes(request(**ENDLESS | options))))
    return until(lambda: node.client.diagnostics()[before:])[0]["id"]


def reply(client):
    _, _, status, body = client.receive()
    return status, layout("dcgm_diag_msg_run_v12").from_buffer_copy(body).diagResponse


@pytest.mark.parametrize(("version", "response_version"), [(10, 11), (11, 11), (12, 12)])
def test_level_1_has_each_gpus_result_and_error(admin, version, response_version):
    status, response = run(admin, version=version, groupId=NO_GROUP, entityIds=b"*,cpu:*")
    assert (status, response.version) == (0, version_word(f"dcgmDiagResponse_v{response_version}", response_version))
    assert results(response) == {("software", 0): PASS, ("software", 1): FAIL}
    assert (response.tests[0].result, response.categories[0].value) == (FAIL, b"Deployment")
    assert errors(response) == [(1, 80)]
    assert [entity.skuDeviceId for entity in response.entities[: response.numEntities]] == [b"2330"] * 2


@pytest.mark.parametrize("version", range(5, 10))
def test_the_older_responses_have_a_place_for_each_check(admin, version):
    def checks(response):
        return {place: each.status for place, each in enumerate(response.levelOneResults) if each.status != NOT_RUN}

    status, response = run(admin, version=version, gpuList=b"0")
    assert (status, response.gpuCount, set(checks(response).values())) == (0, 1, {PASS})
    status, response = run(admin, version=version, gpuList=b"1")
    assert [place for place, result in checks(response).items() if result == FAIL] == [6, 7]
    assert [gpu.gpuId for gpu in response.perGpuResponses[:2]] == [32, 1]
    assert {test.status for test in response.perGpuResponses[1].results} == {NOT_RUN}


def test_a_named_test_runs_with_the_configuration_and_parameters_win_over_that(admin):
    configuration = b"skus: [{id: '2330', memory_bandwidth: {minimum_bandwidth: 90000000}}]"
    options = {"tests": ["Memory Bandwidth"], "configFileContents": configuration}
    status, response = run(admin, version=9, gpuList=b"0", **options)
    place = response.perGpuResponses[0].results[6]
    assert (status, place.status, place.error[0].code) == (0, FAIL, 62)
    status, response = run(admin, entityIds=b"0", parameters=["memory_bandwidth.minimum_bandwidth=1"], **options)
    assert (status, results(response)) == (0, {("software", 0): PASS, ("memory_bandwidth", 0): PASS})


def test_a_level_by_name_an_expected_count_and_ignored_codes(admin):
    status, response = run(admin, tests=["short"], expectedNumEntities=b"gpu:2", ignoreErrorCodes=b"gpu1:80")
    assert (status, set(results(response).values()), errors(response)) == (0, {PASS}, [])


@pytest.mark.parametrize(
    ("options", "expected", "words"),
    [
        ({"validate": 0}, BADPARAM, "level"),
        ({"tests": ["memroy"]}, BADPARAM, "there is no test"),
        ({"tests": ["x" * 50]}, BADPARAM, "too long"),
        ({"tests": ["eud"]}, NO_AVAILABLE_TEST, "there is no test"),
        ({"parameters": ["memory"]}, BADPARAM, "TEST.KEY=VALUE"),
        ({"configFileContents": b"skus: ["}, BADPARAM, "the configuration:1"),
        ({"expectedNumEntities": b"gpu:8"}, BADPARAM, "8 GPUs are expected"),
        ({"entityIds": b"7"}, BADPARAM, "no GPU 7"),
        ({"groupId": NO_GROUP}, BADPARAM, "entities or a group"),
        ({"groupId": 99}, -5, "group 99"),
        ({"fakeGpuList": b"0"}, BADPARAM, "fake"),
        ({"clocksEventMask": b"warm"}, BADPARAM, "HW_SLOWDOWN"),
        ({"ignoreErrorCodes": b"x"}, BADPARAM, "codes"),
    ],
)
def test_a_refusal_has_its_cause_in_the_response(admin, options, expected, words):
    status, response = run(admin, **options)
    assert (status, response.numTests) == (expected, 0)
    assert words in system_error(response)


def test_an_older_response_to_a_bad_request_has_no_pass(admin):
    status, response = run(admin, version=9, gpuList=b"1" * 50)
    assert (status, {check.status for check in response.levelOneResults}) == (BADPARAM, {NOT_RUN})


def test_tcp_can_neither_run_nor_stop_one_and_is_told_the_remedy(node):
    with DcgmClient(node.address) as client:
        status, response = run(client)
        assert (status, "unix://" in system_error(response)) == (NO_PERMISSION, True)
        assert client.ask(client.message(DIAG, 2, "dcgm_diag_msg_stop_v1", 1)) == NO_PERMISSION


def test_a_test_that_could_not_run_is_no_pass(admin):
    options = {"tests": ["memory"], "parameters": ["memory.is_allowed=false"]}
    status, response = run(admin, entityIds=b"0", **options)
    assert (status, results(response)["memory", 0]) == (NO_AVAILABLE_TEST, NOT_RUN)
    assert "memory did not run on GPU 0" in system_error(response)
    status, response = run(admin, version=9, gpuList=b"0", **options)
    assert (status, response.perGpuResponses[0].results[0].status) == (NO_AVAILABLE_TEST, FAIL)


def test_a_stop_from_another_connection_ends_only_a_run_of_the_same_caller(node, admin):
    of_rest = node.client.start_diagnostic(tests=["diagnostic"], parameters={"test_duration": 3600}, entities=[1])
    with DcgmClient(node.socket) as runner:
        number = begin(node, runner, flags=0x20)
        with DcgmClient(node.socket) as finished:
            run(finished)
            assert finished.ask(finished.message(DIAG, 2, "dcgm_diag_msg_stop_v1", 1)) == 0
        with DcgmClient(node.address, source=TRUSTED) as stranger:
            assert stranger.ask(stranger.message(DIAG, 2, "dcgm_diag_msg_stop_v1", 1)) == 0
        assert node.client.diagnostic(number)["state"] == "running"
        assert runner.ask(runner.message(DIAG, 3, "dcgm_core_msg_diag_send_heartbeat_v1", 1)) == 0
        assert admin.ask(admin.message(DIAG, 2, "dcgm_diag_msg_stop_v1", 1)) == 0
        status, response = reply(runner)
    assert (status, results(response)["diagnostic", 0]) == (STOPPED, NOT_RUN)
    assert "stopped on request" in system_error(response)
    assert node.client.diagnostic(of_rest["id"])["state"] == "running"
    node.client.stop_diagnostic(of_rest["id"])


def test_a_client_that_leaves_stops_its_run(node):
    with DcgmClient(node.socket) as runner:
        number = begin(node, runner)
    until(lambda: node.client.diagnostic(number)["reason"], "its client has left")


@pytest.mark.parametrize(
    ("needs_heartbeats", "beats", "state"), [(True, 0, "stopped"), (True, 1, "passed"), (False, 0, "passed")]
)
def test_only_a_client_that_promised_heartbeats_loses_its_run_by_silence(monkeypatch, needs_heartbeats, beats, state):
    now = 0

    async def wait(*_):
        nonlocal now
        now += 400
        if beats:
            await diagnostics.note_heartbeat(session, None)
        return {"id": 1, "state": "running" if now < 2000 else "passed"}

    monkeypatch.setattr(diagnostics, "time", SimpleNamespace(monotonic=lambda: now))
    service = SimpleNamespace(wait_for_diagnostic=wait, stop_diagnostic=AsyncMock(return_value={"state": "stopped"}))
    session = Session(SimpleNamespace(diagnostics=service), Caller(WireProtocol.DCGM, Connection()), None, None)
    report = asyncio.run(diagnostics._outcome(session, {"id": 1, "state": "running"}, needs_heartbeats))
    assert report["state"] == state


def test_a_run_ends_at_its_timeout(admin):
    status, response = run(admin, tests=["diagnostic"], entityIds=b"0", timeoutSeconds=1)
    assert (status, "timeout" in system_error(response)) == (TIMEOUT, True)


def test_errors_that_do_not_fit_are_counted_and_each_gpu_keeps_its_gravest(node, admin):
    run(admin)
    report = node.client.diagnostic(node.client.diagnostics()[-1]["id"])
    for result in report["results"]:
        result["findings"] = [*[finding("hot", "é" * 600)] * 40, finding("hang", "it hangs")]
    response = layout("dcgmDiagResponse_v12")()
    by_test.write_report(response, report)
    assert (response.numErrors, errors(response)[:2]) == (32, [(0, 44), (1, 44)])
    assert response.errors[31].msg.startswith(b"51 more do not fit")
    assert len(response.errors[2].msg.decode()) == 255


def test_the_status_fields_get_a_sample_when_a_test_ends(admin):
    def latest(field):
        message = admin.message(CORE, 79, "dcgm_core_msg_entities_get_latest_values_v4", 4, has_buffer=True)
        message.ev.entitiesCount = message.ev.fieldIdCount = 1
        message.ev.fieldIdList[0] = field
        assert (admin.ask(message), message.ev.cmdRet) == (0, 0)
        return admin.buffer[24:]

    def newest(field):
        message = admin.message(CORE, 54, "dcgm_core_msg_get_multiple_values_for_field_v2", 2, has_buffer=True)
        message.fv.fieldId, message.fv.count, message.fv.order = field, 1, 2
        return admin.ask(message) or message.fv.cmdRet or admin.buffer[24:]

    for gpu, code in ((b"0", 0), (b"1", 80)):
        run(admin, entityIds=gpu)
        assert latest(360) == newest(360) == code.to_bytes(8, "little")
        status = layout("dcgmDiagStatus_v1").from_buffer_copy(newest(362))
        assert (status.testName, status.completedTests, status.totalTests, status.errorCode) == (
            b"software",
            1,
            1,
            code,
        )
    assert newest(356) == NO_DATA

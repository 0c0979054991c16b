"""Where the protocol is served, who may change what, and the engine's own commands."""

import os
from ipaddress import ip_network

import httpx
import pytest

from hostengine import nv_hostengine
from hostengine.dcgm.declaration import DcgmModule
from hostengine.dcgm.layouts import version_word
from hostengine.dcgm.status import Status
from hostengine.dcgm.values import INT64_BLANK
from hostengine.options import parse
from tests.dcgm.client import CORE, DcgmClient
from tests.dcgm.value_client import GPU, ValueClient
from tests.harness import TEMP, Engine, free_address, until

ATTACH = (CORE, 75, "dcgm_core_msg_attach_driver_v1", 1)
DETACH = (CORE, 76, "dcgm_core_msg_detach_driver_v1", 1)
TRUSTED = "127.0.0.2"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e")
    own_port = free_address()
    flags = ("--socket", folder / "s", "--dcgm-listen", own_port, "--dcgm-allow-changes", TRUSTED)
    engine = Engine(folder, *flags).start(env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    engine.socket = folder / "s"
    engine.own_port = own_port
    until(engine.reporting, [0, 1, 2])
    engine.log_before_any_client = engine.log
    yield engine
    assert engine.stop() == 0
    assert "Traceback" not in engine.log


def ask(client, command):
    return client.ask(client.message(*command))


def gpus(client):
    message = client.message(CORE, 34, "dcgm_core_msg_get_all_devices_v1", 1)
    message.dev.supported = 1
    assert (client.ask(message), message.dev.cmdRet) == (0, 0)
    return message.dev.devices[: message.dev.count]


def test_nothing_of_the_protocol_is_loaded_before_its_first_client(engine):
    assert "hostengine.api" in engine.log_before_any_client
    assert "hostengine.dcgm" not in engine.log_before_any_client
    with DcgmClient(engine.address):
        assert "hostengine.dcgm" in engine.log


def test_the_version_the_modules_and_the_engines_health(engine):
    with DcgmClient(engine.address) as client:
        version = client.message(CORE, 10, "dcgm_core_msg_hostengine_version_v1", 1)
        assert client.ask(version) == 0
        assert version.version.rawBuildInfoString.startswith(b"version:4.")
        health = client.message(CORE, 48, "dcgm_core_msg_hostengine_health_v1", 1)
        health.info.overallHealth = 9
        assert (client.ask(health), health.info.overallHealth) == (0, 0)
        assert module_statuses(client)[:4:3] == [3, 3]
        assert module_statuses(client)[DcgmModule.VGPU] == 0


def module_statuses(client):
    message = client.message(CORE, 47, "dcgm_core_msg_module_status_v1", 1)
    message.info.st.version = version_word("dcgmModuleGetStatuses_v1", 1)
    assert (client.ask(message), message.info.cmdRet) == (0, 0)
    return [each.status for each in message.info.st.statuses[: message.info.st.numStatuses]]


def test_introspection(engine):
    with DcgmClient(engine.address) as client:
        memory = client.message(DcgmModule.INTROSPECT, 4, "dcgm_introspect_msg_he_mem_usage_v1", 1)
        assert client.ask(memory) == Status.VER_MISMATCH
        memory.memoryInfo.version = version_word("dcgmIntrospectMemory_v1", 1)
        assert client.ask(memory) == 0
        assert 10**7 < memory.memoryInfo.bytesUsed < 10**9
        cpu = client.message(DcgmModule.INTROSPECT, 5, "dcgm_introspect_msg_he_cpu_util_v1", 1)
        cpu.cpuUtil.version = version_word("dcgmIntrospectCpuUtil_v1", 1)
        assert client.ask(cpu) == 0
        assert 0 < cpu.cpuUtil.total == cpu.cpuUtil.user + cpu.cpuUtil.kernel


def test_a_pause_is_that_of_profiling_and_sampling_goes_on(engine):
    with DcgmClient(engine.socket) as client:
        message = client.message(CORE, 58, "dcgm_core_msg_pause_resume_v1", 1)
        for is_paused in (True, False):
            message.pause = is_paused
            assert client.ask(message) == 0
            assert (module_statuses(client)[DcgmModule.PROFILING] == 5) == is_paused
            assert engine.http.get("/v1/profiling").json()["paused"] == is_paused
            assert engine.reporting() == [0, 1, 2]


def test_the_logging_severity_is_for_an_admin(engine):
    with DcgmClient(engine.socket) as admin, DcgmClient(engine.address, source=TRUSTED) as trusted:
        message = admin.message(CORE, 2, "dcgm_core_msg_set_severity_v2", 2)
        assert (admin.ask(message), trusted.ask(message)) == (0, Status.NO_PERMISSION)
        message.logging.targetSeverity = 7
        assert admin.ask(message) == Status.BADPARAM


def test_a_change_over_tcp_is_refused_logged_with_its_remedy_and_counted(engine):
    for address in (engine.address, engine.own_port):
        with DcgmClient(address) as client:
            assert ask(client, DETACH) == Status.NO_PERMISSION
            assert gpus(client) == [0, 1, 2]
    (line,) = until(lambda: [line for line in engine.log.splitlines() if "core_detach_driver is refused" in line])
    assert "unix://" in line
    assert "--dcgm-allow-changes" in line
    until(lambda: 'refusals_total{command="core_detach_driver",reason="no_permission"} 2' in engine.scrape())


def test_the_protocols_own_port_has_no_rest(engine):
    assert engine.send("GET", f"http://{engine.own_port}/v1/node").status_code == 404


def test_a_client_stays_connected_through_a_detach_an_upgrade_and_a_hung_gpu(engine):
    with DcgmClient(engine.address) as reader, DcgmClient(engine.own_port, source=TRUSTED) as trusted:
        assert [ask(trusted, DETACH), ask(trusted, DETACH)] == [0, 0]
        assert (gpus(reader), engine.machine.is_held()) == ([], False)
        engine.machine.unload()
        assert ask(trusted, ATTACH) == Status.NVML_NOT_LOADED
        engine.machine.install("595.45.04")
        engine.machine.load()
        assert [ask(trusted, ATTACH), ask(trusted, ATTACH)] == [0, 0]
        assert (gpus(reader), engine.client.driver()["version"]) == ([0, 1, 2], "595.45.04")
        engine.machine.set_fault(1, "hang")
        until(lambda: gpus(reader) and engine.states()[1] != "ok")
        assert {0, 2} <= set(gpus(reader))
        with ValueClient(engine.address) as client:
            for is_live in (False, True):
                (hung,) = client.latest([(GPU, 1)], [TEMP], is_live=is_live)
                assert (hung.status, hung.value) == (Status.GPU_IS_LOST, INT64_BLANK)
        engine.machine.heal(1)


def test_it_can_be_turned_off(prepare, tmp_path_factory):
    path = tmp_path_factory.mktemp("o") / "s"
    engine = prepare("--no-dcgm-protocol", "--socket", path).start()
    for address in (engine.address, path):
        with pytest.raises(AssertionError, match="HTTP"):
            DcgmClient(address)
    assert httpx.get(f"http://{engine.address}/v1/node", trust_env=False).status_code == 200


def test_the_flags():
    assert parse(["--dcgm-listen", ":5555"]).dcgm.shares_port
    assert not parse(["--dcgm-listen", ":5556"]).dcgm.shares_port
    trusted = parse(["--dcgm-allow-changes", "::1", "--dcgm-allow-changes", "10.0.0.0/8"]).dcgm.trusted
    assert trusted == (ip_network("::1"), ip_network("10.0.0.0/8"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--no-dcgm-protocol --dcgm-listen 5556", "cannot go with"),
        ("--dcgm-listen :5555 --tls-cert a --tls-key b", "another port"),
        ("--dcgm-listen 5555", "another port"),
        ("--dcgm-listen :5556 --simulate", "loopback only"),
        ("--dcgm-allow-changes 10.0.0.7/8", "not an address or a network"),
    ],
)
def test_flags_that_are_refused(flags, cause, capsys):
    with pytest.raises(SystemExit):
        parse(flags.split())
    assert cause in capsys.readouterr().err


def test_the_shim_opens_only_this_protocol_to_the_network_unless_it_is_told_more():
    def options(words, own_flags=()):
        given = nv_hostengine._parser().parse_args(words.split())
        return parse([*nv_hostengine._listening_flags(given, own_flags), *own_flags])

    assert options("-p 5600").dcgm.listen is None
    everywhere = options("-b ALL -p 5600")
    assert (everywhere.listen, everywhere.dcgm.listen) == (("127.0.0.1", 5600), ("0.0.0.0", 5600))
    assert options("-b ALL", ["--unsafe-no-tls"]).listen == ("0.0.0.0", 5555)

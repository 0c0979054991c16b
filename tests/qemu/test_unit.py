"""The shipped unit under a real systemd."""

import pytest

from tests.qemu.guest import ALL_OK, until

pytestmark = pytest.mark.qemu

AS_NOBODY = "setpriv --reuid nobody --regid nogroup --clear-groups"


def test_a_stop_lets_go_of_the_driver_and_a_start_ends_when_the_ports_answer(guest):
    guest.run("systemctl stop hostengine")
    assert (guest.unit("Result"), guest.run("cat /sys/module/nvidia/refcnt")) == ("success", "0")
    guest.run("systemctl start hostengine; curl -fsS localhost:9400/metrics localhost:5555/v1/gpus")


def test_any_user_reads_over_the_socket_and_only_root_changes(guest):
    host = "--host unix:///run/hostengine/socket"
    assert "2 GPUs found" in guest.run(f"{AS_NOBODY} dcgmi_py discovery -l {host}")
    assert "without the token" in guest.run(f"{AS_NOBODY} dcgmi_py set --detach-driver {host}", exits=None)
    assert guest.get("driver")["state"] == "attached"


def test_the_sandbox_is_read_only_and_hides_no_process(guest):
    inside = f"nsenter --mount --target {guest.unit('MainPID')}"
    for path in ("/etc/file", "/var/file", "/sys/kernel/mm/ksm/run"):
        assert "Read-only" in guest.run(f"{inside} touch {path}", exits=1)
    assert guest.get("holders")["blind_spot"] is None
    assert guest.get("node")["kernel_log_error"] is None


def test_a_reload_keeps_the_process(guest):
    guest.write("/etc/hostengine.yaml", "{}")
    with guest.engine_with("--config /etc/hostengine.yaml"):
        pid = guest.unit("MainPID")
        guest.run("systemctl reload hostengine")
        until(lambda: guest.events("reloaded"))
        assert guest.unit("MainPID") == pid


def test_a_killed_engine_is_started_again_and_leaves_no_holder(guest):
    guest.kill_engine("KILL")
    until(guest.states, ALL_OK)
    assert guest.get("holders")["processes"] == []


def test_the_watchdog_replaces_a_frozen_engine(guest):
    assert "Watchdog timeout" not in guest.run("journalctl --unit hostengine")
    guest.kill_engine("STOP")
    assert "Watchdog timeout" in guest.run("journalctl --unit hostengine")


def test_a_sites_check_sees_the_host_as_another_user(guest):
    guest.run("mkdir -p /etc/hostengine/checks")
    guest.write("/run/check", "#!/bin/sh\ntouch /tmp/from-a-check\necho as $(id -un)\nexit 1\n")
    guest.run("install /run/check /etc/hostengine/checks/one")
    try:
        until(lambda: any("as nobody" in incident["message"] for incident in guest.incidents()))
        assert guest.exists("/tmp/from-a-check")
    finally:
        guest.run("rm /etc/hostengine/checks/one")

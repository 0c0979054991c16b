import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dcgmi_py import Client
from tests.harness import refused, until


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            listener.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(listener.status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.heard, listener.url = [], f"http://127.0.0.1:{listener.server_port}/s3cret"
        listener.status = 204
        threading.Thread(target=listener.serve_forever).start()
        yield listener
        listener.shutdown()


def test_actions_run_after_a_restart_and_their_outcomes_are_journalled(server, hook, tmp_path, spawn):
    (tmp_path / "actions").mkdir()
    (tmp_path / "actions/drain").write_text(f'#!/bin/sh\n{{ echo "$HOSTENGINE_GPU $#"; cat; }} >> {tmp_path}/ran\n')
    (tmp_path / "actions/drain").chmod(0o700)
    server.cli("policy", "--set", "0,0", "-T", 85, "--webhook", hook.url, "--program", "drain", "--clear-after", 1)
    server.restart()
    listener = spawn(server.cli_command("policy", "--reg"), stdout=subprocess.PIPE)
    assert listener.stdout.readline() == "Listening for violations.\n"

    server.sim("fault", 2, "temperature", 86)
    assert [listener.stdout.readline().split(":")[0] for _ in range(3)][::2] == ["Timestamp", "Temperature"]
    server.sim("heal", 2)
    until(lambda: len(server.events("policy_action")), 3)
    assert [(event["kind"], event["gpu"]) for event in hook.heard] == [("policy_violation", 2), ("policy_cleared", 2)]
    first, event = (tmp_path / "ran").read_text().splitlines()
    assert (first, json.loads(event)["data"]["value"]) == ("2 0", 86)
    outcomes = sorted((event["data"]["outcome"], event["data"]["detail"]) for event in server.events("policy_action"))
    assert outcomes == [*[("succeeded", "HTTP 204, at try 1")] * 2, ("succeeded", "exit code 0")]
    assert sum(sample.value for sample in server.series("hostengine_policy_violations")) == 1

    assert server.client.policy()["actions"][0]["url"] == hook.url
    assert Client(server.address, token="another").policy()["actions"][0]["url"] is None
    assert "s3cret" not in server.log + server.scrape() + server.http.get("/v1/events").text
    shown = json.loads(server.cli("policy", "--get", "-j").stdout)["body"]
    assert shown["Violation conditions"] == {"value": "Max temperature threshold - 85"}


def test_a_refused_policy_leaves_the_old_one(server):
    old = server.client.set_policy(0, {"xid": True})
    with refused(422, "invalid", "No such file"):
        server.client.set_policy(0, {"max_power_w": 1}, [{"type": "program", "name": "absent"}])
    with refused(422, "invalid", "takes a url"):
        server.client.set_policy(0, {"max_power_w": 1}, [{"type": "webhook", "name": "a"}])
    with refused(422, "invalid", "max_temp"):
        server.client.set_policy(0, {"max_temp": 1, "xid": True})
    assert "validation" in server.cli("policy", "--set", "1,2", "-x", exits=250).stderr
    assert server.client.policy() == old
    server.cli("policy", "--clear")
    assert server.client.policy()["conditions"] == {}


def install(tmp_path, text):
    (tmp_path / "actions").mkdir()
    (tmp_path / "actions/drain").write_text(f"#!/bin/sh\ncd {tmp_path}\n{text}\n")
    (tmp_path / "actions/drain").chmod(0o700)


def lines(path):
    return path.read_text().split() if path.exists() else []


def outcomes(server, kind):
    return [event["data"]["outcome"] for event in server.events("policy_action") if event["data"]["type"] == kind]


def test_a_failed_webhook_is_tried_again_with_the_same_seq_and_a_program_that_succeeded_is_not(server, hook, tmp_path):
    install(tmp_path, "echo $HOSTENGINE_SEQ >> ran")
    hook.status = 500
    server.cli("policy", "--set", "-T", 85, "--webhook", hook.url, "--program", "drain")
    server.sim("fault", 2, "temperature", 86)
    until(lambda: len(hook.heard) >= 3 and outcomes(server, "program"))
    server.cli("group", "-c", "stored")  # All that came before it is on disk now.
    server.kill()
    hook.status = 204
    server.restart()
    until(lambda: outcomes(server, "webhook")[-1], "succeeded")
    (violation,) = server.events("policy_violation")
    assert outcomes(server, "webhook") == ["failed", "succeeded"]
    assert all(event == hook.heard[0] for event in hook.heard)
    assert [hook.heard[0]["seq"], *map(int, lines(tmp_path / "ran"))] == [violation["seq"]] * 2
    assert (server.value("hostengine_policy_violated"), server.events("policy_cleared")) == (1, [])
    assert "s3cret" not in server.log + server.scrape() + server.http.get("/v1/events").text


def test_a_program_ends_with_the_engine_with_all_its_children_and_is_run_again(server, tmp_path):
    def run_has_started(count):
        return len(lines(tmp_path / "pids")) == 2 * count

    def all_have_ended():
        return not any(os.path.exists(f"/proc/{pid}/fd/1") for pid in lines(tmp_path / "pids"))

    install(tmp_path, "trap '' TERM\n(setsid sleep 600 & echo $$ $! >> pids)\n[ -e done ] || sleep 600")
    server.cli("policy", "--set", "-x", "--program", "drain")
    server.machine.raise_xid(1, 48)
    until(lambda: run_has_started(1))
    server.kill()
    until(all_have_ended, seconds=10)
    server.restart()
    until(lambda: run_has_started(2))
    server.stop()
    until(all_have_ended, seconds=10)

    (tmp_path / "done").touch()
    server.restart()
    until(lambda: outcomes(server, "program"), ["waits", "succeeded"])
    assert not all_have_ended()  # What it left in the background still runs.
    server.stop()
    until(all_have_ended, seconds=10)


def test_a_drill_is_marked_and_runs_a_program_only_if_that_is_rehearsed(server, hook, tmp_path, spawn):
    install(tmp_path, "echo $HOSTENGINE_GPU,$HOSTENGINE_INJECTED >> ran")
    server.cli("policy", "--set", "1,0", "-x", "--webhook", hook.url, "--program", "drain")
    listener = spawn(server.cli_command("policy", "--reg"), stdout=subprocess.PIPE)
    assert listener.stdout.readline() == "Listening for violations.\n"
    server.cli("test", "--inject", "--gpuid", 1, "-f", 230, "-v", 48, "--duration", 1)
    until(lambda: outcomes(server, "webhook"))
    assert outcomes(server, "program") + outcomes(server, "reset") == ["skipped"] * 2
    assert hook.heard[0]["data"]["injected"]
    printed = [listener.stdout.readline() for _ in range(9)]
    assert all("(injected)" in line for line in printed if not line.startswith("Timestamp"))

    until(lambda: server.events("policy_cleared"))
    server.cli("policy", "--set", "-x", "--program", "drain", "--rehearse")
    assert "also for drills" in server.cli("policy", "--get").stdout
    server.cli("test", "--inject", "--gpuid", 2, "-f", 230, "-v", 48)
    until(lambda: lines(tmp_path / "ran"), ["2,1"])
    assert server.events("gpu_reset") == []


def test_a_threshold_on_a_pci_device_is_delivered_and_exported(server, hook):
    device = min((server.machine.root / "sys/bus/pci/drivers/nvidia").glob("0000:*")).name
    entity = f"pci:{device}"
    counter = server.machine.root / "sys/bus/pci/devices" / device / "aer_dev_nonfatal"
    counter.write_text("TOTAL_ERR_NONFATAL 3\n")
    group = until(
        lambda: server.send("POST", "/v1/groups", json={"name": "bus", "entities": [entity]}).json().get("id")
    )
    shown = server.cli("policy", "-g", group, "--set", "-T", 85, "--threshold", "8101>2", "--webhook", hook.url)
    assert f"max_temperature_c cannot fire on {entity}" in shown.stderr
    (event,) = until(lambda: hook.heard)
    assert (event["gpu"], event["data"]["entity"], event["data"]["value"]) == (None, entity, 3)
    (sample,) = server.series("hostengine_policy_violated")
    assert sample.labels == {"entity": entity, "condition": "DCGM_FI_DEV_PCI_AER_NONFATAL_TOTAL"}
    assert "PCI_AER_NONFATAL_TOTAL" in server.cli("policy", "-g", group, "--get").stdout
    assert f"policy/{group}" in [sample.labels["part"] for sample in server.series("hostengine_part_success")]


def test_the_manuals_drain_runs_for_the_hardware_and_not_for_an_application(server, tmp_path):
    (tmp_path / "actions").mkdir()
    script = f'#!/bin/sh\necho "$HOSTENGINE_GPU $HOSTENGINE_SYSTEM $HOSTENGINE_SEVERITY" >> {tmp_path}/ran\n'
    (tmp_path / "actions/drain").write_text(script)
    (tmp_path / "actions/drain").chmod(0o700)
    conditions = ("--health", "failure", "--incident", "rule=gpu_hot", "--xids", "info,63")
    server.cli("policy", "--set", *conditions, "--program", "drain")
    assert server.client.policy()["conditions"] == {
        "health": "failure",
        "incidents": [{"rule": "gpu_hot", "severity": "warning"}],
        "xid_numbers": [63],
        "xid_classes": ["info"],
    }
    assert "Health warning of gpu_hot" in server.cli("policy", "--get").stdout
    assert "did you mean" in server.cli("policy", "--set", "--incident", "rule=gpu_hott", exits=255).stderr
    server.cli("policy", "--set", "--xids", "fatal", exits=1)
    server.sim("xid", 0, 13)
    server.sim("fault", 1, "remap_failed", 1)
    until(lambda: server.events("policy_action"))
    assert (tmp_path / "ran").read_text() == "1 memory failure\n"
    assert "node" in [sample.labels.get("entity") for sample in server.series("hostengine_policy_violations")]

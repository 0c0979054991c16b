"""--config on a running engine, and `dcgmi_py expect`."""

import os
import signal
import socket

import yaml

from tests.harness import command, refused, run, until

FILE = """
groups: [{name: team, entities: [0, 1]}]
health_watches: [{group: team}]
policies: [{group: team, conditions: {max_temperature_c: %d}}]
"""


def reload(engine, file, text, kind):
    """Returns the message of the event that tells of it."""
    earlier = len(engine.events(kind))
    file.write_text(text)
    engine.process.send_signal(signal.SIGHUP)
    return until(lambda: engine.events(kind)[earlier:])[0]["message"]


def outdated(engine):
    return {sample.labels["reason"] for sample in engine.series("hostengine_config_outdated") if sample.value}


def test_check_starts_nothing(tmp_path):
    file = tmp_path / "node.yaml"
    check = [command("hostengine"), "--config", file, "--check"]
    file.write_text(f"flags: {{state_dir: {tmp_path}/state}}")
    assert run(check).stdout == f"{file} is valid.\n"
    file.write_text(f"flags: {{state_dir: {tmp_path}/state, collectors: {tmp_path}/absent.csv}}")
    assert "absent.csv" in run(check, exits=1).stderr
    assert list(tmp_path.iterdir()) == [file]


def test_a_reload_applies_all_or_nothing_and_what_leaves_the_file_goes(prepare, tmp_path):
    file = tmp_path / "node.yaml"
    file.write_text(FILE % 90)
    engine = prepare("--config", file).start()
    limit = lambda: engine.send("GET", "/v1/groups/2/policy").json()["conditions"]["max_temperature_c"]  # noqa: E731
    until(lambda: engine.client.group(2)["entities"], ["gpu:0", "gpu:1"])
    with refused(409, "conflict", str(file)):
        engine.client.delete_group(2)
    assert str(file) in engine.send("PUT", "/v1/groups/2/health", json={"systems": []}).json()["message"]
    assert engine.send("PUT", "/v1/groups/2/health", json={"systems": ["all"]}).is_success

    message = reload(engine, file, FILE % 80 + "flags: {expect_gpus: many}", "reload_refused")
    assert (f"{file}:5:" in message, limit(), outdated(engine)) == (True, 90, {"refused"})
    assert "many" not in message.replace(str(file), "")
    until(lambda: "flags.expect_gpus" in engine.log)

    costly = "watches: [{fields: [150, 155], interval_s: 0.01, max_age_s: 86400}]"
    assert "over the budget" in reload(engine, file, FILE % 80 + costly, "reload_refused")

    flags = "flags: {expect_gpus: 4, no_hostname: true, collect_interval: 7}"  # The last is on the command line.
    message = reload(engine, file, FILE % 80 + flags, "reload_partial")
    assert message.endswith("need a restart: flags.no_hostname")
    until(lambda: f"overrides these keys of {file}: flags.collect_interval" in engine.log)
    assert (limit(), outdated(engine)) == (80, {"needs_restart"})
    assert "too_few_gpus" in [incident["rule"] for incident in engine.client.node_health()["incidents"]]

    reload(engine, file, FILE % 70, "reloaded")
    assert (limit(), outdated(engine)) == (70, set())
    engine.restart()
    assert [group["id"] for group in engine.client.groups()] == [0, 2]

    engine.command = engine.command[:-2]
    engine.restart()
    assert [group["id"] for group in engine.client.groups()] == [0]


def test_a_good_nodes_declaration_passes_it_and_catches_one_that_was_never_whole(prepare, tmp_path):
    file = tmp_path / "node.yaml"
    file.write_text("{}")
    good = prepare("--config", file, preset="h100", folder=tmp_path).start()
    until(lambda: good.client.node_health()["overall"], "healthy")
    written = good.cli("expect").stdout
    expected = yaml.safe_load(written)["expect"]
    assert (expected["nvswitch"]["count"], expected["port"]["rate_gbps"]) == (4, 400)
    gpus = expected["gpu"]
    assert (gpus["count"], gpus["pcie_width"], gpus["driver_version"]) == (8, 16, good.client.driver()["version"])
    reload(good, file, written, "reloaded")
    until(lambda: good.client.node_health()["overall"], "healthy")
    good.restart()
    until(lambda: good.client.node_health()["overall"], "healthy")
    assert good.events("health_incident") == []
    good.stop()

    bad = prepare("--config", file, preset="h100", folder=tmp_path / "bad")
    bad.machine.remove(7, 5)
    bad.start()
    until(lambda: ("too_few:gpu", "failure") in [(i["rule"], i["severity"]) for i in bad.client.incidents()])
    assert "7 of the 8 GPUs" in bad.cli("diag", "-r", 1, exits=205).stdout
    assert "--force" in bad.cli("expect", exits=253).stderr
    assert yaml.safe_load(bad.cli("expect", "--force").stdout)["expect"]["gpu"]["count"] == 7


def test_an_ignored_fault_is_named_and_fails_neither_health_nor_a_diagnostic(prepare, tmp_path):
    file = tmp_path / "node.yaml"
    file.write_text("ignore: [{rule: double_bit_ecc}]")
    engine = prepare("--config", file, preset="h100").start()
    until(lambda: engine.client.node_health()["overall"], "healthy")
    engine.sim("fault", 0, "dbe", 1)
    until(lambda: engine.client.node_health().get("ignored"))
    shown = engine.cli("health", "--node")
    assert "0:double_bit_ecc is ignored" in shown.stdout + shown.stderr
    assert engine.client.node_health()["overall"] == "healthy"
    engine.cli("diag", "-r", 1, "-i", 0)


def test_systemd_hears_of_a_start_once_the_settings_are_made_and_a_reload_changes_them(prepare, tmp_path):
    file = tmp_path / "node.yaml"
    file.write_text("settings: [{gpus: all, power_limit_w: 200}, {gpus: '1f:00.0', power_limit_w: 9000}]")
    engine = prepare("--config", file)
    limits = lambda: [card.settings.get("power_limit_mw") for card in engine.machine.world.cards]  # noqa: E731
    engine.machine.set_init_time(2.5)  # Longer than the engine waits before it serves.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}{os.getpid()}")
        systemd.settimeout(60)
        engine.start(env={**os.environ, "NOTIFY_SOCKET": f"@{tmp_path.name}{os.getpid()}"})
        assert systemd.recv(100) == b"READY=1"
    assert limits() == [200_000, None, 200_000]
    assert [each.labels["gpu"] for each in engine.series("hostengine_config_drift") if each.value] == ["1"]
    assert "power_limit_w" in engine.cli("config", "--clear").stderr

    reload(engine, file, "settings: [{model: rtx 4090, power_limit_w: 300}]", "reloaded")
    until(limits, [200_000, 300_000, 300_000])

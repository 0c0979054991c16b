"""Configuration targets and group members through restarts, maintenance and a full disk."""

import pytest

from hostengine.modules import TABLES
from hostengine.store.database import Database
from tests.harness import can_unshare, fill_disk, refused, until

CAPPED = {"power_limit_mw": 200_000}


def settings(engine):
    return [card.settings for card in engine.machine.world.cards]


def targets(engine):
    return {each["gpu"]: each["target"]["power_limit_w"] for each in engine.client.config_targets()}


def drifting(engine):
    return [
        (each.labels["gpu"], each.labels["setting"]) for each in engine.series("hostengine_config_drift") if each.value
    ]


def rebind(engine, slot):
    engine.machine.unbind(slot, 30)
    engine.machine.bind(slot)


def start_again(engine):
    until(engine.start().reporting, [0, 1, 2])


def kill(engine):
    engine.kill()
    until(lambda: not engine.machine.is_held())


def test_targets_and_drift_outlast_a_kill_but_not_a_rebind_or_a_boot(engine):
    engine.client.set_config(0, {"power_limit_w": 200})
    engine.sim("power-limit", 0, 250)
    until(lambda: drifting(engine), [("0", "power_limit_w")])
    engine.client.create_group("stored after the drift")
    kill(engine)
    rebind(engine, 2)
    start_again(engine)
    assert targets(engine) == {0: 200, 1: 200}
    assert drifting(engine) == [("0", "power_limit_w")]
    assert [config["drift"] for config in engine.client.group_config()] == [["power_limit_w"], [], []]
    assert len(engine.events("config_drift")) == 1
    assert settings(engine) == [{"power_limit_mw": 250_000}, CAPPED, {}]

    engine.client.detach_driver(restore=True)
    kill(engine)
    engine.machine.set_boot_id()
    start_again(engine)
    assert targets(engine) == {}


def test_a_restart_makes_again_what_the_driver_dropped_and_leaves_earlier_drift(engine):
    engine.sim("persistence", "off")
    engine.client.set_config(0, {"power_limit_w": 200})
    with engine.machine.job(0):
        engine.sim("power-limit", 0, 250)
        until(lambda: drifting(engine))
        engine.stop()
        engine.machine.forget_idle_settings()
        assert settings(engine)[1:] == [{}, {}]
        start_again(engine)
        until(lambda: sorted(event["gpu"] for event in engine.events("config_restored")), [1, 2])
        assert settings(engine) == [{"power_limit_mw": 250_000}, CAPPED, CAPPED]
        assert drifting(engine) == [("0", "power_limit_w")]


def test_a_maintenance_puts_everything_back_after_a_kill_and_for_a_card_that_comes_late(engine):
    client = engine.client
    group = client.create_group("team", [0, 1, 2])["id"]
    client.set_health_watch(group, ["all"])
    client.set_config(0, {"power_limit_w": 200})
    client.detach_driver(restore=True)
    client.detach_driver()
    client.remove_from_group(group, [0])
    rebind(engine, 1)
    client.unbind(2)
    engine.restart()
    client.attach_driver()
    assert settings(engine)[:2] == [CAPPED] * 2
    assert client.group(group)["entities"] == ["gpu:1"]
    engine.machine.bind(2)
    until(lambda: [event["gpu"] for event in engine.events("config_restored")], [1, 2])
    assert settings(engine) == [CAPPED] * 3
    assert client.group(group)["entities"] == ["gpu:1", "gpu:2"]
    assert client.health(group)["overall"] == "healthy"

    client.unbind(2)
    client.bind(2)
    assert targets(engine) == {0: 200, 1: 200}
    assert client.group(group)["entities"] == ["gpu:1"]


def test_locked_clocks_that_cannot_be_made_again_show_as_drift(server):
    server.cli("config", "--set", "--lockclocks", "400,900", "-i", 1)
    server.machine.set_value(1, "settings_fail", 1)
    assert "did not get locked_clocks_mhz back" in server.cli("set", "--reset", 1).stderr
    assert drifting(server) == [("1", "locked_clocks_mhz")]
    server.machine.set_value(1, "settings_fail", 0)
    server.client.enforce_config(0)
    assert drifting(server) == []


def test_an_unbind_that_was_asked_for_is_stored_as_such(engine):
    bus_id = engine.client.unbind(1)["pci_bus_id"]
    engine.unbind(2)
    kill(engine)
    folder = engine.state_dir / "simulated" / engine.preset
    assert Database(folder, TABLES).load()[0].boot.released == {bus_id}


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a private mount namespace")
def test_on_a_full_disk_nothing_is_done_to_a_gpu(prepare, tmp_path):
    folder = tmp_path / "state/simulated/workstation"
    # The state goes on a small file system, and the simulated machine stays where it is.
    steps = (
        'mount --bind "$0/host" "$0/../keep"',
        'mount -t tmpfs -o size=1m none "$0"',
        'mkdir "$0/host"',
        'mount --bind "$0/../keep" "$0/host"',
        'exec "$@"',
    )
    engine = prepare(wrapper=["unshare", "-rm", "sh", "-c", " && ".join(steps), folder])
    assert settings(engine) == [{}] * 3
    (folder.parent / "keep").mkdir()
    start_again(engine)
    client = engine.client
    client.set_config(0, {"power_limit_w": 200})
    client.unbind(2)
    fill_disk(engine, folder)

    for change in (
        lambda: client.bind(2),
        lambda: client.unbind(1),
        lambda: client.reset(1),
        lambda: client.set_config(0, {"power_limit_w": 150}),
        lambda: client.forget_config(0),
    ):
        with refused(507, "storage"):
            change()
    assert engine.states() == {0: "ok", 1: "ok", 2: "detached"}
    assert settings(engine)[:2] == [CAPPED] * 2
    assert targets(engine) == {0: 200, 1: 200}

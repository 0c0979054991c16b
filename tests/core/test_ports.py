"""The rules of InfiniBand and RoCE ports, from sysfs to the incidents."""

import shutil

import pytest

from hostengine.collectors import deadline
from hostengine.collectors.ports import PORTS, fields, reader
from hostengine.core import changes
from hostengine.core.entity import Entity
from hostengine.rules.causes import explains
from hostengine.sim.pcie import adapter_place
from hostengine.sim.ports import CONNECTX_6, CONNECTX_7
from tests.core.port_bench import PortBench
from tests.harness import until

HOUR = 3600
PORT_1 = Entity("port", "mlx5_1/1")


@pytest.fixture
def new(tmp_path):
    """Three adapters that no engine has seen."""
    return PortBench(tmp_path)


@pytest.fixture
def ports(new):
    assert new.scan() == {}
    return new


def flap(ports, number=1):
    ports.port(number).down()
    ports.scan()
    ports.port(number).up()
    return ports.scan()


def break_file(ports, name):
    """Reads of it fail until the function that is returned is called."""
    path = ports.path(1, name)
    text = path.read_text()
    path.unlink()
    path.mkdir()

    def mend():
        path.rmdir()
        path.write_text(text)

    return mend


def acknowledged(ports):
    return {f"{each.entity.key} {each.rule}" for each in ports.incidents if ports.bench.health.acknowledgement(each)}


def forget(ports, path):
    ports.bench.change(changes.forget_entity, path)


def test_the_rules_rest_on_good_ports(ports, monkeypatch):
    ports.scan(10)
    monkeypatch.setattr("hostengine.modules.health.evaluator.run_rule", lambda *given: pytest.fail(given[0].name))
    assert ports.scan(60) == {}


def test_good_ports_are_checked_and_cause_no_writes(ports):
    stored = ports.node.definitions
    assert ports.scan(600) == {}
    assert ports.node.definitions is stored
    results = ports.bench.health.results(PORT_1)
    assert (results.checked, results.unchecked) == ({"network"}, [])


# Down.


def test_a_port_that_goes_down_is_a_warning_and_then_a_failure_whatever_the_engine_does(ports):
    ports.port(1).down()
    assert ports.scan() == {"mlx5_1/1 port_down": "warning"}
    assert ports.message == "the port is down (polling)"
    assert ports.scan(200) == {"mlx5_1/1 port_down": "warning"}
    assert ports.restart().scan(40) == {"mlx5_1/1 port_down": "failure"}
    ports.port(1).up()
    assert ports.scan() == {}


def test_a_site_can_shorten_the_wait(ports):
    ports.node.thresholds = {"port_down": {"failure_after_s": 0}}
    ports.port(1).down()
    assert ports.scan() == {"mlx5_1/1 port_down": "failure"}


def test_a_port_that_was_never_cabled_is_no_incident_and_may_go(new):
    new.port(2).down()
    new.port(2).count("symbol_error", 65535)
    assert new.scan() == new.scan(HOUR) == {}
    new.port(2).remove()
    assert new.scan() == {}


def test_a_port_without_a_subnet_manager_says_so_and_fails_only_if_it_has_worked(new):
    new.port(2).lose_manager()
    new.scan()
    new.port(1).lose_manager()
    new.scan()
    assert new.scan(300) == {"mlx5_1/1 port_down": "failure", "mlx5_2/1 port_down": "warning"}
    assert all("subnet manager" in incident.message for incident in new.incidents)


def test_a_new_port_is_given_the_boot_to_find_its_subnet_manager(new):
    new.port(2).lose_manager()
    assert new.reboot().scan() == new.scan() == {}
    assert new.scan(300) == {"mlx5_2/1 port_down": "warning"}


def test_after_a_boot_a_port_has_five_minutes_to_come_up(ports):
    ports.port(1).down()
    assert ports.reboot().scan() == {"mlx5_1/1 port_down": "warning"}
    assert ports.scan(280) == {"mlx5_1/1 port_down": "warning"}
    assert ports.scan(20) == {"mlx5_1/1 port_down": "failure"}


def test_a_forgotten_port_may_stay_down(ports):
    ports.port(1).down()
    assert ports.scan()
    forget(ports, PORT_1.path)
    assert ports.scan() == {}


# Flapping.


def test_three_drops_are_a_failure_for_twelve_hours_across_restarts_and_reboots(ports):
    assert flap(ports) == {}
    ports.restart().scan()
    assert flap(ports) == {}
    ports.reboot(ago_s=HOUR).scan()
    assert flap(ports) == {"mlx5_1/1 port_flapping": "failure"}
    assert ports.restart().scan(11 * HOUR) == {"mlx5_1/1 port_flapping": "failure"}
    assert ports.scan(HOUR) == {}


def test_a_drop_between_two_readings_is_a_warning_for_ten_minutes(ports):
    ports.port(1).count("link_downed", 1)
    ports.port(1).count("symbol_error", 5000)
    assert ports.scan() == {"mlx5_1/1 port_flapping": "warning"}
    assert ports.scan(600) == {}


def test_a_reading_counts_one_drop_however_far_the_counter_rose(ports):
    for severity in ("warning", "warning", "failure"):
        ports.port(1).count("link_downed", 3)
        assert ports.scan() == {"mlx5_1/1 port_flapping": severity}


def test_drops_while_the_engine_was_stopped_count_as_one_unless_that_was_long(ports):
    ports.port(1).count("link_downed", 3)
    assert ports.restart().scan(60) == {"mlx5_1/1 port_flapping": "warning"}
    ports.port(2).count("link_downed", 3)
    assert ports.restart().scan(24 * HOUR) == {}


@pytest.mark.parametrize(("apart_s", "found"), [(86_400, {}), (0, {"mlx5_1/1 port_flapping": "failure"})])
def test_a_clock_that_is_set_back_brings_no_drops_together_and_erases_none(ports, apart_s, found):
    for _ in range(3):
        ports.node.clock_offset += apart_s
        flap(ports)
    ports.scan(700)
    ports.node.clock_offset -= 70 * 86_400
    assert ports.scan(70) == found


def test_a_port_without_counters_flaps_too(new):
    shutil.rmtree(new.path(1, "ports/1/counters"))
    for state in ["4: ACTIVE", "1: DOWN"] * 3 + ["4: ACTIVE"]:
        new.write(1, "ports/1/state", state)
        found = new.scan()
    assert found == {"mlx5_1/1 port_flapping": "failure"}


def test_neither_a_boot_nor_a_subnet_managers_absence_is_a_drop(ports):
    ports.reboot().scan()
    for _ in range(3):
        assert flap(ports) == {}
    ports.scan(300)
    for _ in range(3):
        ports.port(1).lose_manager()
        ports.scan()
        ports.port(1).up()
        assert ports.scan() == {}


# Slow.


def test_a_port_that_is_slower_than_it_was_is_a_failure_until_that_is_forgotten(ports):
    for number in range(3):
        ports.port(number).train(100)
    assert ports.reboot().scan() == {f"mlx5_{number}/1 port_slow": "failure" for number in range(3)}
    for number in range(3):
        forget(ports, f"port:mlx5_{number}/1")
    assert ports.scan() == {}


def test_a_port_that_alone_is_slower_than_its_siblings_is_a_warning(new):
    new.port(1).train(200)
    assert new.scan() == {"mlx5_1/1 port_slow": "warning"}
    assert "200 Gb/s" in new.message


def test_ports_of_another_model_link_layer_or_network_are_no_siblings(new):
    new.add(3, CONNECTX_6)
    new.add(4, CONNECTX_7._replace(gbps=100))
    new.write(4, "ports/1/link_layer", "Ethernet")
    new.add(5, CONNECTX_7._replace(gbps=200))
    new.add(6, CONNECTX_7._replace(gbps=200))
    assert new.scan() == {}


def test_the_rate_of_a_port_that_is_down_is_not_judged(ports):
    ports.port(1).down()
    ports.port(1).train(10)
    assert ports.scan() == {"mlx5_1/1 port_down": "warning"}


@pytest.mark.parametrize("name", ["ports/1/link_layer", "board_id", "hca_type"])
def test_an_identity_that_cannot_be_read_keeps_the_best_rate_and_is_read_again(ports, name):
    mend = break_file(ports, name)
    ports.port(1).train(100)
    assert ports.restart().scan() == {"mlx5_1/1 port_slow": "failure"}
    mend()
    assert ports.scan() == {"mlx5_1/1 port_slow": "failure"}
    ports.write(1, "ports/1/link_layer", "Ethernet")
    mend = break_file(ports, name)
    assert ports.restart().scan() == {"mlx5_1/1 port_slow": "failure"}
    mend()
    assert ports.scan() == {}  # It is known to be another model only now.


def test_one_reading_of_a_higher_rate_is_not_the_best_and_two_are(tmp_path):
    ports = PortBench(tmp_path, adapters=2)
    ports.scan()
    for readings, found in [(1, {}), (2, {"mlx5_1/1 port_slow": "failure", "mlx5_0/1 port_slow": "warning"})]:
        ports.write(1, "ports/1/rate", "4000 Gb/sec (4X NDR)")
        assert ports.scan() == {}
        if readings == 2:
            ports.scan()
        ports.port(1).train(400)
        assert ports.scan() == found


def test_the_rate_of_a_port_that_is_not_active_is_not_the_best(ports):
    ports.port(1).lose_manager()
    ports.write(1, "ports/1/rate", "800 Gb/sec (4X XDR)")
    for _ in range(3):
        ports.scan()
    ports.port(1).train(400)
    ports.port(1).up()
    assert ports.scan() == {}


def test_a_first_rate_that_two_reads_disagree_on_is_not_the_best(new, monkeypatch):
    real = reader.read_text
    rates = iter(["400 Gb/sec", "4000 Gb/sec"])
    monkeypatch.setattr(
        reader, "read_text", lambda path: next(rates, real(path)) if path.endswith("_1/ports/1/rate") else real(path)
    )
    assert new.scan() == new.scan() == {}


def test_a_port_that_slows_straight_after_its_first_reading_is_a_failure(ports):
    ports.port(1).train(100)
    assert ports.scan() == {"mlx5_1/1 port_slow": "failure"}


# Errors.


@pytest.mark.parametrize(
    ("file", "allowed", "severity"),
    [
        ("counters/symbol_error", 120, "failure"),
        ("counters/local_link_integrity_errors", 0, "failure"),
        ("counters/excessive_buffer_overrun_errors", 0, "failure"),
        ("counters/link_error_recovery", 5, "warning"),
        ("counters/port_rcv_errors", 120, "warning"),
        ("hw_counters/rnr_nak_retry_err", 0, "warning"),
    ],
)
def test_errors_over_their_limit_in_an_hour_are_an_incident_and_older_ones_are_not(new, file, allowed, severity):
    new.write(1, f"ports/1/{file}", "7")
    new.scan()
    new.write(1, f"ports/1/{file}", str(7 + allowed))
    assert new.scan() == {}
    new.write(1, f"ports/1/{file}", str(8 + allowed))
    assert new.restart().scan(1500) == {"mlx5_1/1 port_errors": severity}
    assert new.restart().scan(60) == {"mlx5_1/1 port_errors": severity}
    assert new.scan(HOUR) == {}


def test_a_slow_trickle_of_errors_and_a_reset_of_the_counter_are_no_incident(ports):
    for _ in range(8):
        ports.port(1).count("symbol_error", 35)
        assert ports.scan(1500) == {}
    ports.write(1, "ports/1/counters/symbol_error", "0")
    assert ports.scan() == {}


def test_errors_that_come_with_a_down_are_not_counted_and_later_ones_are(ports):
    ports.port(1).down()
    ports.port(1).count("symbol_error", 900)
    assert ports.scan() == {"mlx5_1/1 port_down": "warning"}
    ports.port(1).count("local_link_integrity_errors", 1)
    ports.port(1).up()
    assert ports.scan() == {}
    ports.port(1).count("symbol_error", 121)
    assert ports.scan() == {"mlx5_1/1 port_errors": "failure"}
    assert ports.message == "121 symbol errors in the last hour"


def test_acknowledged_errors_return_only_with_more_of_them(ports):
    def is_acknowledged_after(counter):
        ports.port(1).count(counter, 1)
        ports.scan()
        return ports.bench.health.acknowledgement(*ports.incidents) is not None

    ports.port(1).count("symbol_error", 500)
    ports.scan()
    ports.bench.acknowledge("port:mlx5_1/1:port_errors")
    assert is_acknowledged_after("port_rcv_errors")
    assert not is_acknowledged_after("symbol_error")


def test_a_full_counter_is_a_warning_until_it_is_reset(new):
    new.port(1).count("local_link_integrity_errors", 15)
    new.port(2).count("link_downed", 254)
    assert new.scan() == {"mlx5_1/1 port_counter_saturated": "warning"}
    new.write(1, "ports/1/counters/local_link_integrity_errors", "0")
    assert new.scan() == {}


def test_an_adapter_that_has_no_counters_is_unchecked_and_one_that_loses_them_is_a_warning(new):
    def lose_counters(number):
        for file in new.path(number, "ports/1").glob("*counters/*"):
            file.write_text("N/A (no PMA)\n")

    lose_counters(1)
    assert new.scan() == {}
    unchecked = {rule.name for rule, _ in new.bench.health.results(PORT_1).unchecked}
    assert unchecked == {"port_errors"}
    lose_counters(2)
    assert new.scan() == new.restart().scan() == {"mlx5_2/1 no_network_data": "warning"}


@pytest.mark.parametrize(
    ("field", "value", "rule"),
    [
        (fields.STATE, 1, "port_down"),
        (fields.RATE, 100, "port_slow"),
        (fields.LINK_DOWNED, 3, "port_flapping"),
        (fields.SYMBOL_ERRORS, 500, "port_errors"),
    ],
)
def test_a_drill_raises_the_rule_and_leaves_no_past(ports, field, value, rule):
    ports.node.injections = {PORT_1: {field: (value, ports.bench.now + 10)}}
    assert list(ports.scan()) == [f"mlx5_1/1 {rule}"]
    assert ports.incidents[0].is_injected
    assert ports.scan(10) == {}


# Adapters that go.


def test_a_lost_adapter_is_a_failure_until_it_is_back_also_just_after_a_boot(ports):
    ports.port(1).remove()
    assert ports.scan() == ports.reboot().scan() == {"mlx5_1/1 missing": "failure"}
    ports.add(1)
    assert ports.scan() == {}


def test_the_ports_of_one_card_have_one_cause(new):
    new.port(3).add(CONNECTX_7, adapter_place(1)._replace(address="0000:20:00.1"))
    new.scan()
    for number in (1, 2, 3):
        new.port(number).remove()
    new.scan()
    first, other, second = sorted(new.incidents, key=lambda incident: incident.entity.key)
    assert explains(new.node, first, second)
    assert not explains(new.node, first, other)


def test_when_the_names_shift_the_lost_adapter_is_blamed_and_each_port_keeps_its_past(new):
    new.add(3, CONNECTX_7._replace(gbps=100, board="storage"))
    new.port(2).down()  # It has no cable.
    new.scan()
    new.port(1).remove()
    new.rename(2, "mlx5_1")
    new.rename(3, "mlx5_2")
    lost = {"mlx5_1@0000:20:00.0/1 missing": "failure"}
    assert new.reboot(ago_s=HOUR).scan() == new.restart().scan(HOUR) == lost
    assert new.node.best(Entity("port", "mlx5_2/1"), fields.RATE) == 100

    new.rename(2, "mlx5_3")
    new.rename(1, "mlx5_2")
    new.add(1, CONNECTX_7._replace(gbps=200))
    assert new.reboot(ago_s=HOUR).scan() == {"mlx5_1/1 port_slow": "failure"}
    assert set(new.node.definitions.remembered) == {f"port:mlx5_{number}/1" for number in (0, 1, 3)}


def test_an_acknowledged_loss_follows_the_port_through_its_names_and_covers_no_other(ports):
    ports.port(1).remove()
    ports.scan()
    ports.bench.acknowledge("port:mlx5_1/1:missing")
    ports.rename(2, "mlx5_1")
    ports.reboot(ago_s=HOUR).scan()
    assert acknowledged(ports) == {"mlx5_1@0000:20:00.0/1 missing"}
    ports.rename(1, "mlx5_2")
    ports.reboot(ago_s=HOUR).scan()
    assert acknowledged(ports) == {"mlx5_1/1 missing"}
    ports.rename(2, "mlx5_1")
    ports.scan()
    ports.port(1).remove()
    assert len(ports.scan()) == 2
    (lost,) = acknowledged(ports)
    assert ports.node.definitions.rows(PORTS)[f"port:{lost.split()[0]}"].place.address == "0000:20:00.0"


def test_any_acknowledgement_follows_a_port_that_is_renamed(ports):
    ports.port(1).train(100)
    ports.scan()
    ports.bench.acknowledge("port:mlx5_1/1:port_slow")
    ports.rename(1, "ibp32s0")
    ports.scan()
    assert acknowledged(ports) == {"ibp32s0/1 port_slow"}


def test_an_acknowledged_loss_outlasts_the_wait_for_the_driver_after_a_boot(ports):
    unregister(ports, 1)
    ports.scan()
    ports.bench.acknowledge("port:mlx5_1/1:missing")
    ports.reboot().scan()
    ports.scan(300)
    assert acknowledged(ports) == {"mlx5_1/1 missing"}


def test_an_adapter_that_udev_renames_or_that_moves_to_another_slot_is_the_same(ports):
    ports.rename(1, "ibp32s0")
    guid = ports.path(2, "node_guid").read_text().strip()
    ports.port(2).remove()
    ports.add(2, slot=7)
    ports.write(2, "node_guid", guid)
    assert ports.scan() == {}
    assert set(ports.states) == {"mlx5_0/1", "ibp32s0/1", "mlx5_2/1"}


def test_a_replaced_adapter_does_not_inherit_the_drops(ports):
    flap(ports)
    flap(ports)
    assert flap(ports)
    ports.port(1).remove()
    ports.add(1)
    assert ports.reboot().scan() == {}


def unregister(ports, number):
    """As the kernel does: the PCI function stays. Returns its folder."""
    folder = ports.path(number).resolve()
    ports.path(number).unlink()
    shutil.rmtree(folder.parent)
    return folder.parent.parent


def test_an_adapter_without_its_driver_is_waited_for_only_after_a_boot(ports):
    unregister(ports, 1)
    assert ports.scan() == {"mlx5_1/1 missing": "failure"}
    assert ports.reboot().scan() == {"mlx5_1/1 port_down": "warning"}
    assert "driver" in ports.message
    assert ports.scan(300)["mlx5_1/1 missing"] == "failure"


def test_an_adapter_in_another_namespace_or_a_virtual_machine_is_detached_and_still_remembered(ports):
    (unregister(ports, 1) / "infiniband").mkdir()
    device = unregister(ports, 2)
    (device / "driver").unlink()
    ports.tree.link_driver(device.name, "vfio-pci")
    assert ports.scan() == ports.restart().scan(HOUR) == {}
    assert ports.states == {"mlx5_0/1": "ok", "mlx5_1/1": "detached", "mlx5_2/1": "detached"}
    ports.tree.remove_device(device.name)
    assert ports.scan() == {"mlx5_2/1 missing": "failure"}


def test_a_container_that_sees_no_adapters_is_quiet(ports):
    shutil.rmtree(ports.tree.root / "sys/class")
    assert ports.restart().scan() == {}
    shutil.rmtree(ports.tree.root / "sys")
    assert ports.restart().scan() == {}


def test_two_functions_that_become_a_bond_are_not_missing(new):
    new.port(3).add(CONNECTX_7, adapter_place(1)._replace(address="0000:20:00.1"))
    new.scan()
    unregister(new, 3)
    new.rename(1, "mlx5_bond_0")
    assert new.scan() == {}
    assert new.states["mlx5_3/1"] == "detached"


def test_a_bridge_that_was_taken_for_an_adapter_is_forgotten(ports):
    ports.write(1, "device/vpd", "SMDL=SW_MNG")
    assert ports.restart().scan() == {}
    assert set(ports.states) == {"mlx5_0/1", "mlx5_2/1"}


def give_master(ports, number, driver):
    master = f"sys/devices/masters/{number}/net/eth0"
    ports.tree.write(f"sys/bus/vmbus/drivers/{driver}/bind", "")
    ports.tree.write(f"{master}/type", "1")
    ports.tree.link(f"{master}/device", f"sys/devices/masters/{number}")
    ports.tree.link(f"sys/devices/masters/{number}/driver", f"sys/bus/vmbus/drivers/{driver}")
    device = ports.path(number, "device").resolve().relative_to(ports.tree.root)
    ports.tree.link(f"{device}/net/enP1s1/master", master)


@pytest.mark.parametrize(
    ("layer", "driver", "found"),
    [
        ("Ethernet", "hv_netvsc", {}),
        ("Ethernet", "another", {"mlx5_1/1 missing": "failure"}),
        ("InfiniBand", "hv_netvsc", {"mlx5_1/1 missing": "failure"}),
    ],
)
def test_only_azures_accelerated_networking_may_be_taken_away(new, layer, driver, found):
    new.write(1, "ports/1/link_layer", layer)
    give_master(new, 1, driver)
    new.scan()
    new.port(1).remove()
    assert new.scan() == found


def test_a_function_that_is_seen_before_it_has_its_master_is_left_out_when_it_comes_up(new):
    new.write(1, "ports/1/link_layer", "Ethernet")
    new.port(1).down()
    new.scan()
    give_master(new, 1, "hv_netvsc")
    new.port(1).up()
    new.scan()
    new.port(1).remove()
    assert new.scan() == {}


# Adapters that block or fail.


def test_an_adapter_whose_reads_fail_is_a_warning_and_then_a_failure(ports):
    mends = [break_file(ports, f"ports/1/{name}") for name in ("state", "phys_state", "rate")]
    assert ports.scan() == ports.scan(20) == {"mlx5_1/1 no_network_data": "warning"}
    assert ports.restart().scan(10)["mlx5_1/1 no_answer"] == "failure"
    for mend in mends:
        mend()
    assert ports.scan() == {}


def test_an_engine_that_may_not_read_a_port_does_not_fail_it(ports, monkeypatch):
    def refuse(path):
        raise PermissionError

    monkeypatch.setattr(reader, "read_text", refuse)
    ports.scan()
    assert "failure" not in ports.scan(60).values()


def test_a_blocked_adapter_is_a_warning_and_then_a_failure_and_the_others_are_judged(ports, monkeypatch):
    monkeypatch.setattr(deadline, "PATIENCE_S", 0.5)
    ports.port(0).hang()
    ports.port(2).down()
    down = {"mlx5_2/1 port_down": "warning"}
    assert until(ports.scan, {"mlx5_0/1 no_network_data": "warning"} | down)
    assert ports.restart().scan(30)["mlx5_0/1 no_answer"] == "failure"
    ports.port(0).up()
    ports.port(2).up()
    until(ports.scan, {})

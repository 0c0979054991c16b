"""What must not drain a node. Like `faults.py`, this is ground truth, and is never changed to fit the engine."""

import os
import signal

import psutil

from hostengine.sim.host import count_memory_errors
from hostengine.sim.pcie import count_errors
from tests.month.faults import POWER_BRAKE
from tests.month.host import MANAGER, SLOTS

# The catalogue's action for these is to restart the application, or nothing.
APPLICATION_XIDS = (8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 45, 60, 68, 69, 70, 80, 96, 126, 137, 139)
DAY_S = 86_400
POWER_CAP = 0x4

HARMLESS = {}
ENDS_ENGINE = set()


def harmless(story):
    HARMLESS[story.__name__] = story
    return story


def ends_engine(story):
    ENDS_ENGINE.add(story.__name__)
    return harmless(story)


@harmless
def application_xids(site, slot):
    for code in site.random.sample(APPLICATION_XIDS, 4):
        site.host.xid(slot, code, pid=site.pid_on(slot), program="python")
        site.node.run(2)


@harmless
def crash_loop(site, slot):
    """A broken job, started again and again on every GPU. It fills the journal."""
    for _ in range(10):
        for each in SLOTS:
            for code in APPLICATION_XIDS:
                site.host.machine.log(f"NVRM: Xid (PCI:{site.host.card(each).address[:-2]}): {code}, pid=1, name=a, x")
        site.node.run(1)


@harmless
def xids_that_need_nothing_now(site, slot):
    for code in (92, 94, 121, 157, 163, 162):
        site.host.xid(slot, code)
        site.node.run(2)


@harmless
def row_to_be_remapped(site, slot):
    site.host.set(slot, remap_pending=1)
    site.host.xid(slot, 63)


@harmless
def corrected_errors(site, slot):
    host = site.host
    for _ in range(3):
        host.add(slot, "sbe", site.random.randint(1, 5))
        host.add(slot, "replays", 1)
        host.add(slot, "nvlink_crc", 1)
        host.ports[slot].count("symbol_error", site.random.randint(1, 5))
        count_errors(host.tree, host.card(slot).address, "correctable", None, 1)
        count_memory_errors(host.root, slot % 2, "corrected", 1)
        site.node.run(10)


@harmless
def capped_and_warm(site, slot):
    site.host.set(slot, hot_clock=90, temperature=83, clock_events=POWER_CAP)
    site.node.run(180)
    site.host.set(slot, hot_clock=0, temperature=0, clock_events=0)


@harmless
def wild_power_reading(site, slot):
    site.host.set(slot, power_w=3700)
    site.node.run(10)
    site.host.set(slot, power_w=0)


@harmless
def brief_power_brake(site, slot):
    site.host.set(slot, clock_events=POWER_BRAKE)
    site.node.run(3)
    site.host.set(slot, clock_events=0)


@harmless
def idle_link_trains_down(site, slot):
    site.end_jobs()
    site.node.run(5)
    site.host.set(slot, idle=1, pcie_generation=1, pcie_width=8)
    site.node.run(180)
    site.host.set(slot, pcie_generation=0, pcie_width=0)


@harmless
def port_flaps_once(site, slot):
    port = site.host.ports[site.counts["port_flaps_once"] % len(SLOTS)]
    port.down()
    site.node.run(site.random.uniform(2, 40))
    port.lose_manager()
    site.node.run(3)
    port.up()


@harmless
def subnet_manager_restarts(site, slot):
    for port in site.host.ports:
        port.lose_manager()
    site.node.run(60)
    for port in site.host.ports:
        port.up()


@harmless
def counters_are_reset(site, slot):
    site.host.zero_counters()


@harmless
def clock_is_stepped(site, slot):
    site.node.clock.wall_offset += site.random.choice((-3600, -5, 5, 3600))


@harmless
def clock_is_wrong_for_a_while(site, slot):
    step_s = site.random.choice((-70, 70)) * DAY_S
    site.node.clock.wall_offset += step_s
    site.node.run(70)
    site.node.clock.wall_offset -= step_s


@harmless
def drill(site, slot):
    site.node.ask("PUT", f"gpus/{site.host.card(slot).uuid}/fields/230/injection", {"value": 79})


@harmless
def driver_process_is_killed(site, slot):
    for child in psutil.Process(site.node.engine.pid).children():
        os.kill(child.pid, signal.SIGKILL)


@harmless
def upgrade_in_maintenance(site, slot):
    node = site.node
    node.referee.is_in_maintenance = True
    begun = node.ask("POST", "maintenances", {"mark": 2**40 + int(node.elapsed), "drain": True, "services": True})
    path = f"maintenances/{begun['id']}"

    def reach(phase):
        assert node.run_until(lambda: node.ask("GET", path)["phase"] == phase, 600), node.ask("GET", path)

    node.run(10)
    site.end_jobs()
    reach("ready")
    site.replace_driver()
    node.ask("POST", f"{path}/release")
    reach("restored")
    node.ask("POST", f"{path}/finish", {"exit_code": 0})
    node.run(10)
    node.referee.is_in_maintenance = False


@harmless
def upgrade_while_detached(site, slot):
    site.end_jobs()
    site.node.ask("POST", "driver/detach")
    site.host.stop_daemons()
    site.replace_driver()
    site.start_fabric(meanwhile=lambda: site.node.ask("POST", "driver/attach"))


@ends_engine
def upgrade_while_stopped(site, slot):
    site.end_jobs()
    site.node.stop_engine()
    site.host.stop_daemons()
    site.replace_driver()
    site.start_fabric(meanwhile=site.node.start_engine)


@ends_engine
def engine_is_restarted(site, slot):
    site.restart_engine(signal.SIGTERM)


@ends_engine
def engine_is_killed(site, slot):
    site.restart_engine(signal.SIGKILL)


@ends_engine
def planned_reboot(site, slot):
    site.end_jobs()
    site.host.daemons.stop(MANAGER)  # systemd stops the units in no order.
    site.node.run(site.random.uniform(0, 5))
    site.reboot()


@ends_engine
def power_cut(site, slot):
    site.reboot(signal.SIGKILL)

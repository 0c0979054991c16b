"""Restarting the driver's daemons, stopping them for a maintenance, and pausing the GPU Operator's pods."""

import asyncio
import shutil
from contextlib import asynccontextmanager, contextmanager

import pytest

from hostengine.core.entity import Entity
from hostengine.core.errors import Code
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.stored import FABRIC_LACKS_RESET, PODS_PAUSED
from hostengine.modules.health import node_report
from hostengine.schedulers.scheduler import SchedulerError
from hostengine.sim.daemons import SimulatedDaemons
from tests.services.site import Site, refused

STOP, START = (f"systemctl {verb} nvidia-fabricmanager.service" for verb in ("stop", "start"))
GPU = "00000000:18:00.0"


class Operator:
    """Removes and restores the device plugin, as the GPU Operator does on a change of the node's labels."""

    is_down = False

    async def pause_gpu_clients(self):
        self.daemons.stop("device-plugin")

    async def resume_gpu_clients(self):
        if self.is_down:
            raise SchedulerError("no answer")
        self.daemons.start("device-plugin")


@pytest.fixture
def site(tmp_path, request):
    preset, mode = request.param
    site = Site(tmp_path, preset)
    site.scheduler = Operator() if mode == "operator" else None
    for card in site.machine.world.cards[3:]:
        site.machine.remove(card.slot, 5)
    site.daemons = SimulatedDaemons(site.root)
    site.daemons.set_mode(mode)
    site.run(site.start())
    yield site
    site.close()


def on(preset, mode="systemd"):
    return pytest.mark.parametrize("site", [(preset, mode)], indirect=True)


def commands(site):
    lines = (site.root / "commands.log").read_text().splitlines()
    return [line for line in lines if "is-active" not in line and " -pm " not in line]


@contextmanager
def listed_job(site):
    """The census leaves out this process, which is the engine."""
    folder = site.root / "proc/4194380"
    (folder / "fd").mkdir(parents=True)
    (folder / "fd/3").symlink_to(site.root.resolve() / site.machine.world.cards[0].node)
    status = "State:\tS (sleeping)\nPPid:\t1\nUid:\t1000\t1000\t1000\t1000"
    for name, text in {"comm": "train", "status": status, "cgroup": "0::/", "maps": ""}.items():
        (folder / name).write_text(text)
    yield
    shutil.rmtree(folder)


async def stays():
    return False


@on("a100")
async def test_on_ampere_fabric_manager_restarts_without_a_reset(site):
    daemons = site.modules.daemons
    assert daemons.service_of(Entity("gpu", GPU)) == "fabric-manager"
    with refused(Code.INVALID):
        await daemons.restart_service("sshd", 60)
    await daemons.restart_service("fabric-manager", 60)
    assert commands(site) == [STOP, START]


@on("workstation")
@pytest.mark.parametrize("verb", ["unbind", "reset"])
async def test_no_unbind_starts_under_a_job_that_came_while_the_engine_let_go(site, monkeypatch, verb):
    site.daemons.stop("persistenced")
    driver_closed = Cards.driver_closed

    @asynccontextmanager
    async def closed_as_a_job_starts(cards):
        async with driver_closed(cards):
            with listed_job(site):
                yield

    monkeypatch.setattr(Cards, "driver_closed", closed_as_a_job_starts)
    bound, operations = site.node.host.bound, site.modules.operations
    bus_id = site.node.inventory.gpus[0].binding.bus_id
    with refused(Code.OPERATION_FAILED, "a job has started meanwhile"):
        await (operations.perform(verb, bus_id, 60) if verb == "unbind" else operations.resets.reset([bus_id], 60))
    await site.engine.rescan()
    assert site.node.host.bound == bound


@on("b200")
async def test_from_hopper_on_a_restart_has_a_reset_in_between(site):
    await site.modules.daemons.restart_service("fabric-manager", 60)
    assert commands(site) == [STOP, "nvidia-smi -r", START]


@on("gb200")
async def test_imex_is_stopped_for_a_reset_and_that_takes_the_node(site):
    gpus = [gpu.binding.bus_id for gpu in site.node.members(0)]
    assert (await site.modules.resets.plan(gpus[:1])).needs_idle_node
    await site.modules.resets.reset(gpus[:1], 60)
    stop, start = (f"systemctl {verb} nvidia-imex.service" for verb in ("stop", "start"))
    assert commands(site) == [stop, f"nvidia-smi -r -i {gpus[0]}", start]


@on("h100")
async def test_daemons_that_were_stopped_for_a_detach_start_after_the_attach(site):
    daemons = site.modules.daemons
    with refused(Code.CONFLICT):
        await daemons.stop_daemons(60)
    await site.modules.latch.detach(0, stays)
    assert await daemons.stop_daemons(60) == ["fabric-manager", "persistenced"]
    await site.engine.rescan()
    assert site.daemons.running == []
    await site.modules.latch.attach(0, stays)
    await site.until(lambda: len(site.daemons.running) == 2 and not site.node.is_in_reset)
    assert commands(site)[-3:] == ["nvidia-smi -r", "systemctl start nvidia-persistenced.service", START]


@on("h100", "operator")
async def test_the_device_plugin_makes_way_and_is_remembered_until_it_is_back(site):
    site.scheduler.daemons = site.daemons
    site.daemons.start("device-plugin")
    site.scheduler.is_down = True
    with refused(Code.OPERATION_FAILED, "still paused"):
        await site.modules.resets.reset([GPU], 60)
    assert commands(site) == [f"nvidia-smi -r -i {GPU}"]
    site.scheduler.is_down = False
    await site.restart_as_if_killed()
    await site.until(lambda: not site.node.definitions.value(PODS_PAUSED))
    assert "device-plugin" in site.daemons.running


@on("h100")
@pytest.mark.parametrize("has_job", [False, True])
async def test_fabric_manager_that_an_installer_has_started_still_gets_its_reset(site, has_job):
    daemons = site.modules.daemons
    await site.modules.latch.detach(0, stays)
    await daemons.stop_daemons(60)
    site.daemons.start("fabric-manager")
    before = len(commands(site))
    if has_job:
        with listed_job(site), refused(Code.OPERATION_FAILED, "without a reset"):
            await daemons.start_daemons(60)
        assert STOP not in commands(site)[before:]
    else:
        await daemons.start_daemons(60)
        assert [line for line in commands(site)[before:] if "persistenced" not in line] == [
            STOP,
            "nvidia-smi -r",
            START,
        ]
    assert site.node.definitions.value(FABRIC_LACKS_RESET) == has_job


@on("h100")
@pytest.mark.parametrize("guests", ["vfio-pci", "vgpu-manager"])
async def test_fabric_manager_is_not_stopped_for_a_maintenance_under_virtual_machines(site, guests):
    await site.modules.latch.detach(0, stays)
    if guests == "vfio-pci":
        site.daemons.set_mode("aside")
        site.machine.unbind(2, 5)
        site.machine.bind(2, guests)
        await site.engine.rescan()
    else:
        site.daemons.start(guests)
    with refused(Code.IN_USE, "virtual machines"):  # With another code, the client would stop it.
        await site.modules.daemons.stop_daemons(60)
    assert "fabric-manager" in site.daemons.running


@on("h100", "operator")
async def test_a_maintenance_leaves_the_operators_daemons_running(site):
    await site.modules.latch.detach(0, stays)
    assert await site.modules.daemons.stop_daemons(60) == []
    assert await site.modules.daemons.start_daemons(60) == []
    assert not (site.root / "commands.log").exists()


@on("h100")
async def test_fabric_manager_is_not_stopped_under_a_job_that_starts_as_the_reset_begins(site):
    reset = asyncio.create_task(site.modules.resets.reset([], 60, whole_node=True))
    while not site.modules.operations.slots_in_reset():
        await asyncio.sleep(0)
    with listed_job(site), refused(Code.OPERATION_FAILED, "a job has started"):
        await reset
    assert STOP not in commands(site)
    assert not site.node.definitions.value(FABRIC_LACKS_RESET)


@on("h100")
async def test_no_verdict_counts_as_checked_during_a_reset(site):
    def held():
        unchecked = node_report(site.node, site.modules.health)["unchecked"]
        return {each["gpu"] for each in unchecked if each["reason"] == "in_reset"}

    reset = asyncio.create_task(site.modules.resets.reset([GPU], 60))
    await site.until(lambda: site.node.supervisor.is_suspended)
    assert held() == {0, 1, 2}
    await reset
    assert held() == set()

"""Restarting the driver's daemons, stopping them for a maintenance, and pausing the GPU Operator's pods."""

import pytest

from hostengine.core.entity import Entity
from hostengine.core.errors import Code
from hostengine.modules.devices.stored import PODS_PAUSED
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


async def stays():
    return False


@on("a100")
async def test_on_ampere_fabric_manager_restarts_without_a_reset(site):
    resets = site.modules.resets
    assert resets.service_of(Entity("gpu", GPU)) == "fabric-manager"
    with refused(Code.INVALID):
        await resets.restart_service("sshd", 60)
    await resets.restart_service("fabric-manager", 60)
    assert commands(site) == [STOP, START]


@on("b200")
async def test_from_hopper_on_a_restart_has_a_reset_in_between(site):
    await site.modules.resets.restart_service("fabric-manager", 60)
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
    resets = site.modules.resets
    with refused(Code.CONFLICT):
        await resets.stop_daemons(60)
    await site.modules.latch.detach(0, stays)
    assert await resets.stop_daemons(60) == ["fabric-manager", "persistenced"]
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

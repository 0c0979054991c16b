"""Handing a GPU to a virtual machine, and taking it back."""

import asyncio
from functools import partial

from hostengine.core.errors import Code, Refusal
from hostengine.core.host import sysfs_address
from hostengine.export.findings import findings
from hostengine.hotplug import iommu
from hostengine.hotplug.write import driver_of, reserved_for
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.stored import HANDED_OVER
from hostengine.modules.health import node_report
from hostengine.services.devices import HandoverOperation
from hostengine.services.health import NewHealthWatch
from hostengine.services.reservations import NewReservation
from hostengine.services.topology import Selectors
from hostengine.sim.machine import Machine
from hostengine.sim.tree import DEVICES, Tree
from hostengine.sim.vfio import SimulatedVfio
from tests.services.site import refused
from tests.services.test_daemons import GPU, listed_job, on
from tests.services.test_daemons import site as site

CARD = sysfs_address(GPU)


def hand_over(site, **options):
    return site.services.devices.hand_over(site.admin, "0", HandoverOperation(**options))


def take_back(site, **options):
    return site.services.devices.take_back(site.admin, "0", HandoverOperation(**options))


def drivers(site, *addresses):
    return [driver_of(f"{site.root}/{DEVICES}/{address}") for address in addresses]


def under_way(site):
    return site.modules.operations.handovers.under_way(GPU)


async def configured(site):
    """Returns a test that the GPU has its setting, its group and its persistence mode."""
    group = await site.group(site.admin, "0")
    await site.modules.config.set(group, {"power_limit_w": 250})

    def is_as_before():
        card = site.machine.world.cards[0]
        has_limit = card.settings.get("power_limit_mw") == 250_000
        members = [gpu.id for gpu in site.node.members(group)]
        return has_limit and members == [0] and "persistenced" in site.daemons.holding(card.node)

    return is_as_before


@on("h100-nvl")
async def test_a_card_goes_with_its_functions_is_no_failure_and_returns_as_it_was(site):
    vfio = SimulatedVfio(site.root)
    others = [vfio.add_to_group(CARD, kind) for kind in ("audio", "usb", "bridge")]
    site.daemons.start("dcgm-exporter")
    site.node.expected_gpus = 3
    is_as_before = await configured(site)
    group = max(site.node.definitions.groups)
    await site.services.health.set_health_watch(site.admin, group, NewHealthWatch(systems=["all"]))
    seen = []

    def watch():
        seen.extend([*site.node.problems, *findings(site.node, site.modules.health)])

    watching = asyncio.create_task(site.engine.until(watch, 100))
    for _ in range(2):
        assert (await hand_over(site))["driver"] == "vfio-pci"
    assert drivers(site, *others) == ["vfio-pci", "vfio-pci", "pcieport"]
    assert node_report(site.node, site.modules.health)["incidents"] == []
    assert (await site.services.health.get_health(site.admin, group))["incidents"] == []
    with vfio.guest(CARD):
        with refused(Code.IN_USE, "virtual machine"):
            await take_back(site, wait_s=0)
        returning = asyncio.create_task(take_back(site))
        await site.until(lambda: under_way(site) and under_way(site).step.note)
    assert (await returning)["id"] == 0
    assert is_as_before()
    assert (await take_back(site))["driver"] == "nvidia"
    assert drivers(site, *others) == ["snd_hda_intel", "xhci_hcd", "pcieport"]
    assert "dcgm-exporter" in site.daemons.holding(site.machine.world.cards[0].node)
    watching.cancel()
    assert seen == []


@on("l40s")
async def test_while_it_waits_for_a_job_the_gpu_is_offered_to_nobody_and_the_wait_can_be_ended(site):
    select = partial(site.services.topology.get_selection, site.admin, Selectors(count=3))
    with listed_job(site):
        with refused(Code.IN_USE, "train"):
            await hand_over(site, wait_s=0)
        for ending in ("taken back", "hung up", "job ends"):
            site.admin.connection.has_hung_up = False
            waiting = asyncio.create_task(hand_over(site))
            await site.until(lambda: under_way(site))
            with refused(Code.TOO_FEW_GPUS, "virtual machine"):
                await select()
            if ending == "job ends":
                with refused(Code.IN_USE, "goes on waiting: .*train"):
                    await hand_over(site, wait_s=0)
                break
            if ending == "taken back":
                await take_back(site)
            site.admin.connection.has_hung_up = ending == "hung up"
            with refused(Code.OPERATION_FAILED, "cancelled"):
                await waiting
            assert 0 in (await select())["gpus"]
    assert (await waiting)["driver"] == "vfio-pci"


@on("l40s")
async def test_a_reservation_is_waited_for(site):
    reservations = site.services.reservations
    held = await reservations.reserve(site.admin, NewReservation(entities=["0"], hold_s=600))
    with refused(Code.IN_USE, "reserved"):
        await hand_over(site, wait_s=0)
    await site.modules.latch.detach(0, lambda: False)  # The reservation outlasts this.
    with refused(Code.IN_USE, "reserved"):
        await hand_over(site, wait_s=0)
    await site.modules.latch.attach(0, lambda: False)
    await reservations.end_reservation(site.admin, held["id"])
    assert (await hand_over(site, wait_s=0))["driver"] == "vfio-pci"


@on("l40s")
async def test_a_failure_half_way_puts_everything_back(site, monkeypatch):
    audio = SimulatedVfio(site.root).add_to_group(CARD, "audio")
    is_as_before = await configured(site)
    start = Cards.start

    def failing(cards, verb, bus_id):
        if (verb, sysfs_address(bus_id)) == fails:
            raise Refusal(Code.NO_ANSWER, "the kernel says no")
        return start(cards, verb, bus_id)

    monkeypatch.setattr(Cards, "start", failing)
    fails = ("to-vfio", audio)
    with refused(Code.OPERATION_FAILED, "says no. Everything is as it was"):
        await hand_over(site)
    assert drivers(site, CARD, audio) == ["nvidia", "snd_hda_intel"]
    assert not reserved_for(f"{site.root}/{DEVICES}/{CARD}")
    assert is_as_before()
    fails = ("bind", CARD)
    await hand_over(site)
    with refused(Code.OPERATION_FAILED, "says no. Everything is as it was"):
        await take_back(site)
    assert drivers(site, CARD, audio) == ["vfio-pci"] * 2


@on("l40s")
async def test_the_next_engine_goes_on_from_each_write(site, monkeypatch):
    audio = SimulatedVfio(site.root).add_to_group(CARD, "audio")
    is_as_before = await configured(site)
    site.least_gpus = 2
    finish = Cards.finish
    reached = asyncio.Event()
    done = set()

    async def stalling(cards, write, if_late):
        await finish(cards, write, if_late)
        step = tuple(write.args[-2:])
        if step not in done and step[0] != "check-group":
            done.add(step)
            reached.set()
            await asyncio.Event().wait()

    monkeypatch.setattr(Cards, "finish", stalling)
    for move, writes, driver in ((hand_over, 3, "vfio-pci"), (take_back, 4, "nvidia")):
        asking = asyncio.create_task(move(site))
        for _ in range(writes):
            await reached.wait()
            reached.clear()
            asking.cancel()
            await site.restart_as_if_killed()
        await site.until(lambda: not under_way(site))
        assert drivers(site, CARD) == [driver]
    assert drivers(site, audio) == ["snd_hda_intel"]
    await site.until(is_as_before)


@on("l40s")
async def test_a_reboot_returns_the_card_to_its_groups(site):
    group = await site.group(site.admin, "0")
    await hand_over(site)
    vfio = SimulatedVfio(site.root)
    with vfio.guest(CARD):
        asking = asyncio.create_task(take_back(site))
        await site.until(lambda: under_way(site))
        asking.cancel()
        await site._stop()
    vfio.from_vfio(CARD)
    site.machine.bind(0)
    site.machine.set_boot_id()
    await site.start()
    await site.until(lambda: not under_way(site) and not site.node.definitions.rows(HANDED_OVER))
    assert [gpu.id for gpu in site.node.members(group)] == [0]


@on("h100")
async def test_a_gpu_is_not_taken_out_of_the_hosts_fabric(site):
    with refused(Code.NOT_SUPPORTED, "Fabric Manager"):
        await hand_over(site)
    site.daemons.stop("fabric-manager")
    (site.root / "usr/bin/systemctl").unlink()
    with refused(Code.NOT_SUPPORTED, "modprobe vfio-pci"):
        await hand_over(site)
    assert drivers(site, CARD) == ["nvidia"]


def test_a_group_that_cannot_go_is_refused_by_name(tmp_path):
    machine = Machine.build(tmp_path, ["a6000", "a6000"])
    card, other = (each.address for each in machine.world.cards)
    vfio = SimulatedVfio(tmp_path)
    vfio.load()
    audio, _, disk, network = (vfio.add_to_group(card, kind) for kind in ("audio", "bridge", "disk", "network"))
    Tree(tmp_path).join_iommu_group(other, "0")
    for name in (rf"{disk} \(a disk controller, nvme", rf"{network} \(a network", rf"{other} \(a GPU, nvidia"):
        with refused(Code.CONFLICT, name):
            iommu.functions_to_hand_over(tmp_path, card)
    machine.unbind(1, 5)
    for address in (disk, network, other):
        vfio.to_vfio(address)
    assert iommu.functions_to_hand_over(tmp_path, card) == [audio]
    Tree(tmp_path).link(f"{DEVICES}/{card}/virtfn0", f"{DEVICES}/{disk}")
    with refused(Code.CONFLICT, "virtual functions"):
        iommu.functions_to_hand_over(tmp_path, card)
    Tree(tmp_path).leave_iommu_group(card)
    with refused(Code.NOT_SUPPORTED, "no IOMMU"):
        iommu.functions_to_hand_over(tmp_path, card)

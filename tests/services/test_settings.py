"""Declared settings on a simulated engine, with an RTX A6000 and two RTX 4090s."""

import asyncio

import pytest

from hostengine.core.errors import Code
from hostengine.modules.config import declared
from hostengine.modules.config.entries import Entry
from hostengine.services.config import NewSettings
from hostengine.services.health import NewAcknowledgement
from hostengine.services.topology import NewSelection
from hostengine.sim.daemons import SimulatedDaemons
from tests.services.site import Site, refused

CAP = {"power_limit_w": 200.0}


class SettingsSite(Site):
    entries = ()

    def assemble(self):
        self.modules.health.watch_all("test", True)
        self.modules.settings.configure("node.yaml", self.entries)

    async def declare(self, *entries):
        self.entries = entries
        self.assemble()
        self.engine.refresh()
        await self.modules.settings.wait(30)

    def made(self, name="power_limit_mw"):
        return [card.settings.get(name) for card in self.machine.world.cards]

    @property
    def incidents(self):
        health = self.modules.health
        found = (each for each in health.incidents.values() if each.name.startswith("setting_"))
        return {health.id_of(each): each.severity for each in found}

    def events(self, kind):
        return [event for event in self.engine.journal.since(0) if event["kind"] == kind]

    async def select(self, count):
        return (await self.services.topology.select(self.admin, NewSelection(count=count)))["gpus"]

    async def set(self, **settings):
        return await self.services.config.set_config(self.admin, 0, NewSettings(**settings))


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(declared, "DRIFT_INTERVAL_S", 0.1)
    site = SettingsSite(tmp_path)
    site.run(site.start())
    yield site
    site.close()


async def never():
    return False


async def test_they_are_back_when_a_reset_or_an_attach_returns_and_a_clients_are_not(site):
    await site.set(power_limit_w=250, compute_mode="exclusive_process")
    await site.declare(Entry(CAP), Entry({"locked_clocks_mhz": (600, 900)}, model="4090"))
    with refused(Code.CONFLICT, "power_limit_w of GPU 0 is declared in node.yaml"):
        await site.set(power_limit_w=250, compute_mode="default")
    await site.modules.resets.reset([site.node.members(0)[1].binding.bus_id], 30)
    assert (site.made(), site.made("locked_mhz")) == ([200_000] * 3, [None, 900, 900])
    assert site.made("compute_mode") == [3] * 3

    await site.modules.latch.detach(0, never)
    site.machine.unload()
    site.machine.load()
    await site.modules.latch.attach(0, never)
    assert (site.made(), site.made("compute_mode")) == ([200_000] * 3, [None] * 3)
    await site.services.config.forget_config(site.admin, 0)
    view = await site.services.config.get_config(site.admin, "0")
    assert (view["target"]["power_limit_w"], view["declared"], view["drift"]) == (200, ["power_limit_w"], [])
    assert (site.events("config_drift"), site.incidents) == ([], {})

    await site.declare()
    assert (site.made(), len(site.events("config_forgotten"))) == ([200_000] * 3, 3)
    await site.set(power_limit_w=250)


async def test_a_gpu_is_not_offered_before_its_settings_are_tried(site, monkeypatch):
    may_go_on = asyncio.Event()
    apply = declared.apply_setting

    async def slowly(engine, gpu, *setting):
        if gpu.id == 0:
            await may_go_on.wait()
        return await apply(engine, gpu, *setting)

    monkeypatch.setattr(declared, "apply_setting", slowly)
    declaring = asyncio.create_task(site.declare(Entry(CAP)))
    await site.until(lambda: len(site.events("config_applied")) == 2)
    with refused(Code.TOO_FEW_GPUS, "GPU 0: its declared settings are not yet made"):
        await site.select(3)
    assert "GPU 0 are not yet made" in site.modules.config.lacking(())
    assert [each.entity for each in site.modules.health.incidents.values() if each.name == "settings_pending"]
    may_go_on.set()
    await declaring
    assert (await site.select(3), site.modules.config.lacking(())) == ([0, 1, 2], None)


async def test_a_refusal_costs_nothing_else_and_fails_a_gpu_only_if_it_is_required(site):
    settings = {"power_limit_w": 400.0, "compute_mode": "exclusive_process"}
    await site.declare(Entry(settings))
    await site.until(lambda: site.incidents == {"0:setting_refused:power_limit_w": "warning"})
    assert (site.made(), site.made("compute_mode")) == ([None, 400_000, 400_000], [3] * 3)
    assert "must be from 100 to 300" in site.events("config_failed")[0]["message"]
    assert await site.select(3) == [0, 1, 2]
    with refused(Code.CONFIG_FAILED, "power_limit_w is not in force"):
        await site.services.config.enforce_config(site.admin, 0)

    await site.declare(Entry(settings, is_required=True))
    with refused(Code.TOO_FEW_GPUS, "GPU 0: the declared power_limit_w 400 is not in force"):
        await site.select(3)
    await site.services.health.acknowledge(site.admin, "0:setting_refused:power_limit_w", NewAcknowledgement())
    await site.restart_as_if_killed()
    await site.modules.settings.wait(30)
    assert await site.select(3) == [0, 1, 2]
    assert not site.events("health_cleared")


async def test_what_needs_root_is_named_and_is_tried_again(site, monkeypatch):
    monkeypatch.setattr(declared, "FIRST_PAUSE_S", 0.1)
    site.machine.set_root(False)
    await site.declare(Entry({**CAP, "ecc_mode": False}, model="A6000"))
    await site.until(lambda: len(site.incidents) == 2)
    assert all("must run as root" in event["message"] for event in site.events("config_failed"))
    site.machine.set_root(True)
    await site.until(lambda: site.incidents == {"0:setting_awaits_reset:ecc_mode": "warning"})
    assert (site.made()[0], len(site.events("config_failed"))) == (200_000, 2)


async def test_drift_is_undone_only_where_the_file_says_so_and_not_at_full_speed(site, monkeypatch):
    monkeypatch.setattr(declared, "FIRST_PAUSE_S", 600)
    await site.declare(Entry(CAP), Entry(CAP, model="A6000", on_drift="undo", is_required=True))
    for slot in (0, 1):
        site.machine.configure(slot, {"power_limit_mw": 250_000})
    await site.until(
        lambda: site.events("config_drift_cleared") and list(site.incidents) == ["1:setting_drift:power_limit_w"]
    )
    assert site.made() == [200_000, 250_000, 200_000]
    assert [event["data"]["severity"] for event in site.events("health_incident")] == ["warning"] * 2

    site.machine.configure(0, {"power_limit_mw": 250_000})
    await site.until(lambda: site.incidents.get("0:setting_drift:power_limit_w") == "failure")
    assert (await site.select(2), site.made()[0]) == ([1, 2], 250_000)
    await site.services.config.enforce_config(site.admin, 0)
    assert site.made() == [200_000] * 3
    await site.until(lambda: not site.incidents)


async def test_what_the_driver_drops_in_another_gpus_hotplug_is_made_again_and_is_no_drift(site):
    site.machine.set_persistent(False)
    await site.declare(Entry(CAP), Entry({"persistence_mode": True}, model="A6000"))
    assert [site.machine.world.is_persistent_on(card) for card in site.machine.world.cards] == [True, False, False]
    await asyncio.to_thread(site.machine.unbind, 2, 10)
    await site.until(lambda: site.events("config_applied")[3:] and site.made()[:2] == [200_000] * 2)
    # An unbind that misses the engine's pause gets another, in which the driver drops them again.
    assert {event["gpu"] for event in site.events("config_applied")[3:]} == {1}
    assert not site.events("config_drift")


async def test_a_reset_may_turn_persistence_mode_off_and_brings_no_old_drift_back(site):
    SimulatedDaemons(site.root).set_mode("systemd")
    await site.declare(Entry({"persistence_mode": True}, on_drift="undo"), Entry(CAP))
    site.machine.configure(1, {"power_limit_mw": 250_000})
    await site.until(lambda: site.incidents)
    await site.modules.latch.detach(0, never)
    await site.modules.latch.attach(0, never)
    await site.modules.resets.reset([site.node.members(0)[1].binding.bus_id], 30)
    assert all(map(site.machine.world.is_persistent_on, site.machine.world.cards))
    assert (site.made(), len(site.events("config_drift")), len(site.events("health_incident"))) == ([200_000] * 3, 1, 1)

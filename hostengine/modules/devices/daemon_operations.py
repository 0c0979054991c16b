"""Restarts one of the driver's daemons for a repair, and stops and starts them all for a maintenance."""

from dataclasses import replace

from hostengine.core.entity import GPU, Entity
from hostengine.core.errors import Code, Refusal
from hostengine.engine import Engine
from hostengine.hotplug.daemons import DAEMONS, MANAGER, SUBNET_MANAGER, VGPU_MANAGER, RunBy
from hostengine.hotplug.holders import Census
from hostengine.modules.devices import verify
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.daemons import Daemons
from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.plan import VGPU_GUEST, Switches, stops_of
from hostengine.modules.devices.resets import Resets
from hostengine.modules.devices.restarts import Restarts
from hostengine.modules.devices.situation import VIRTUAL_MODE, find_switches, has_guests
from hostengine.modules.devices.stored import Stopped, with_stopped

MANAGER_ENTITY = Entity("service", MANAGER.name)
SERVICES = {MANAGER_ENTITY: MANAGER.name, Entity("imex", "daemon"): "imex"}
RESTARTABLE = (*SERVICES.values(), "gridd")


class DaemonOperations:
    def __init__(
        self, engine: Engine, cards: Cards, holders: Holders, daemons: Daemons, restarts: Restarts, resets: Resets
    ) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._holders = holders
        self._daemons = daemons
        self._restarts = restarts
        self._resets = resets

    def service_of(self, entity: Entity) -> str | None:
        """The daemon that is meant when an incident of this entity asks for a restart."""
        node = self._node
        if entity.kind != GPU:
            return SERVICES.get(entity)
        if node.latest(entity, VIRTUAL_MODE, node.parts.now) == VGPU_GUEST:
            return "gridd"
        return MANAGER.name if MANAGER_ENTITY in node.present else None

    async def restart_resets_gpus(self, name: str) -> bool:
        return name == MANAGER.name and await find_switches(self._engine) is Switches.HOPPER

    async def restart_service(self, name: str, timeout_s: float) -> None:
        """It need not be running."""
        if name not in RESTARTABLE:
            raise Refusal(Code.INVALID, f"only {', '.join(RESTARTABLE)} can be restarted")
        situation = await self._resets.observe()
        usual = RunBy.DRIVER_CONTAINER if situation.has_driver_container else RunBy.SYSTEMD
        stops = stops_of({name: situation.census.daemons.get(name, usual)}, (), situation.switches)
        if stops.owes_reset:
            await self._resets.reset((), timeout_s, whole_node=True)
            return
        if name == MANAGER.name and situation.has_guests:
            raise Refusal(Code.NOT_SUPPORTED, "Fabric Manager is not restarted while virtual machines may depend on it")
        with self._cards.operation(f"the restart of {DAEMONS[name].program}", timeout_s):
            self._require_idle(stops, situation.census)
            await self._daemons.require_systemd(stops, self._cards.deadline)
            await self._engine.change(lambda node: with_stopped(node.definitions, stops))
            with self._cards.announced("restart", ()):
                async with (
                    verify.health_held(self._engine),
                    self._cards.driver_closed(),
                    self._restarts.started_afterwards(),
                ):
                    await self._daemons.stop(self._cards.deadline)

    async def stop_daemons(self, timeout_s: float) -> list[str]:
        """For work on a detached driver. They start again with `start_daemons`, or else after the attach."""
        with self._cards.operation("the stop of the driver's daemons", timeout_s):
            if not self._node.definitions.is_driver_detached:
                raise Refusal(Code.CONFLICT, "the daemons are stopped only while the driver is detached")
            await self._require_no_guests()
            situation = await self._resets.observe()
            if blind_spot := situation.census.blind_spot:
                raise Refusal(Code.NO_PERMISSION, f"the daemons cannot be found, as {blind_spot}")
            running = situation.census.daemons
            on_host = {name: by for name, by in running.items() if by not in (RunBy.POD, RunBy.DRIVER_CONTAINER)}
            services = {name: by for name, by in on_host.items() if name != SUBNET_MANAGER.name}
            persistent = [bus_id for bus_id, card in situation.cards.items() if card.is_persistent and services]
            stops = replace(stops_of(services, persistent, situation.switches), lasts_for_detach=True)
            await self._daemons.require_systemd(stops, self._cards.deadline)
            self._require_idle(stops, situation.census)
            await self._engine.change(lambda node: with_stopped(node.definitions, stops))
            with self._cards.announced("stop", ()):
                await self._daemons.stop(self._cards.deadline)
            return sorted(self._daemons.stopped.services)

    async def start_daemons(self, timeout_s: float) -> list[str]:
        with self._cards.operation("the start of the driver's daemons", timeout_s):
            names = sorted(self._daemons.stopped.services)
            await self._engine.rescan()  # The module may have been loaded a moment ago.
            with self._cards.announced("start", ()):
                await self._restarts.start_all()
            return names

    def _require_idle(self, stops: Stopped, census: Census) -> None:
        if any(DAEMONS[name].serves_jobs for name in stops.services):
            self._cards.require_free(self._node.host.cards, census.jobs, census.blind_spot)

    async def _require_no_guests(self) -> None:
        """Their jobs are in no census. This comes before each refusal that leaves the daemons to the client."""
        census = await self._holders.census()
        may_run = MANAGER.name in census.daemons or census.blind_spot
        has_any = has_guests(self._node) or VGPU_MANAGER.name in census.daemons
        if may_run and has_any and await find_switches(self._engine) is not Switches.NONE:
            advice = "end them, and stop it yourself"
            raise Refusal(Code.IN_USE, f"virtual machines may depend on Fabric Manager: {advice}")

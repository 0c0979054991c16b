"""Health watches, verdicts and incidents."""

import time

from dcgmi_py import types
from hostengine.core.declared import refuse_if_declared
from hostengine.core.definitions import Definitions
from hostengine.core.node import Node
from hostengine.modules import health
from hostengine.modules.health.documents import MAX_INTERVAL_S as MAX_INTERVAL_S
from hostengine.modules.health.documents import MIN_INTERVAL_S as MIN_INTERVAL_S
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.names import hide_tenants
from hostengine.services.ownership import expiry_time, not_yours, require_own
from hostengine.services.rights import authorize
from hostengine.services.service import Service


class NewHealthWatch(Input):
    """`systems` are "all", or some of pcie, nvlink, memory, inforom, thermal, power and driver."""

    systems: list[str]
    interval_s: float = 5


class NewAcknowledgement(Input):
    note: str = ""


class HealthService(Service):
    async def set_health_watch(self, caller: Caller, group: int, new: NewHealthWatch) -> types.HealthWatch:
        """An admin's watch stays as it is for anyone else. They succeed if it has all that they ask for."""

        def change(node: Node) -> Definitions:
            if caller.is_admin:
                changed = health.set_watch(node, group, new.systems, new.interval_s)
                if changed is not node.definitions:
                    refuse_if_declared(node.definitions, "health_watches", group)
                return changed
            target = node.definitions.group(group)
            if target.connection is None:
                authorize(caller, "keep_health_watch")
            else:  # The watch ends with the group.
                require_own(caller, target, f"group {group}")
            changed = health.set_watch(node, group, new.systems, new.interval_s, expiry_time())
            existing = self._modules.health.declared(group)
            if not existing or existing.expires is not None:
                return changed
            wanted = changed.rows(health.WATCHES).get(group)
            if wanted and set(wanted.systems) <= set(existing.systems):
                return node.definitions
            raise not_yours(f"the health watch of group {group}")

        await self._budgets.ownership.change(caller, change)
        return await self.get_health_watch(caller, group)

    async def get_health_watch(self, caller: Caller, group: int) -> types.HealthWatch:
        watch = self._modules.health.declared(group)
        if not watch:
            return types.HealthWatch(group=group, systems=[], interval_s=None)
        return types.HealthWatch(group=group, systems=list(watch.systems), interval_s=watch.interval_s)

    async def get_health(self, caller: Caller, group: int) -> types.Health:
        module = self._modules.health
        await self._modules.settings.wait()
        await self._engine.reviewed(module.watch_of(group), module)
        return self._report(caller, health.report(self._node, module, group))

    async def get_node_health(self, caller: Caller) -> types.Health:
        module = self._modules.health
        await self._modules.settings.wait()
        await self._engine.reviewed(module.node_watch(), module)
        return self._report(caller, health.node_report(self._node, module))

    async def list_incidents(self, caller: Caller) -> list[types.Incident]:
        module = self._modules.health
        return self._shown(caller, [health.view(module, incident) for incident in module.incidents.values()])

    async def acknowledge(self, caller: Caller, incident: str, new: NewAcknowledgement) -> types.Incident:
        module = self._modules.health
        found = module.find(incident)
        await self._engine.change(lambda node: module.acknowledge(found, new.note, time.monotonic()))
        notice = module.notice("health_acknowledged", "has an acknowledged incident", found, note=new.note)
        self._node.notices.append(notice)
        self._engine.refresh()
        return health.view(module, found)

    def _report(self, caller: Caller, report: types.Health) -> types.Health:
        report["incidents"] = self._shown(caller, report["incidents"])
        report["acknowledged"] = self._shown(caller, report["acknowledged"])
        if "ignored" in report:
            report["ignored"] = self._shown(caller, report["ignored"])
        return report

    def _shown(self, caller: Caller, incidents: list[types.Incident]) -> list[types.Incident]:
        return [hide_tenants(caller, incident, self._modules.tenants.settings) for incident in incidents]

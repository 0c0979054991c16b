"""Reads from the cache what the ledger needs of a card."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from hostengine.core import occupancy
from hostengine.core.entity import GPU_INSTANCE, Entity, State
from hostengine.core.fields import Missing, find_field, named
from hostengine.core.instances import Instance
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES
from hostengine.core.tenant import Occupant, Tenant
from hostengine.modules.ledger.accounts import NO_UID, SYSTEM, UNKNOWN, Account, nobody, stored_name
from hostengine.modules.ledger.meter import INTERVAL_S, Reading
from hostengine.modules.ledger.split import Partition

ENERGY = named("TOTAL_ENERGY_CONSUMPTION")
UTILIZATION = named("GPU_UTIL")
INSTANCE_ACTIVITY = find_field("DCGM_FI_PROF_GR_ENGINE_ACTIVE").id
FREE = named("FB_FREE")
WATCH = LiveWatch((ENERGY, UTILIZATION, occupancy.USED, FREE), INTERVAL_S)  # The default counters have these anyway.
CARD_FACTS = LiveWatch((occupancy.VIRTUAL_MODE, occupancy.CPU_LINKS, occupancy.SHARED), interval_s=600)

SYSTEM_ACCOUNT = nobody(SYSTEM)
UNKNOWN_ACCOUNT = nobody(UNKNOWN)


def watches(node: Node) -> Iterator[LiveWatch]:
    yield from (WATCH, CARD_FACTS)
    divided = tuple(gpu.entity for gpu, layout in node.instances.layouts.items() if layout.slices)
    if divided:
        yield LiveWatch((INSTANCE_ACTIVITY,), INTERVAL_S, entities=divided)


def facts(node: Node, gpu: Gpu, now: float) -> object:
    """While these and the tenants stay the same, a reading differs only in its figures."""
    is_listed = not isinstance(node.record(gpu.entity, PROCESSES, now), Missing)
    return gpu.state, gpu.binding, node.instances.layouts.get(gpu), is_listed


def unseen(gpu: Gpu | None) -> Reading:
    """Of a card that does not answer, or that NVML does not have."""
    reason = gpu.state if gpu else State.DETACHED
    return Reading("", reason, reason)


def read(node: Node, gpu: Gpu, occupants: Sequence[Occupant] | Missing, is_tested: bool, now: float) -> Reading:
    """`is_tested` says that a diagnostic has the card."""
    binding_id = node.binding_id(gpu.binding)
    counter_mj = node.latest(gpu.entity, ENERGY, now)
    if isinstance(occupants, Missing):
        return Reading(binding_id, counter_mj, occupants)
    layout = node.instances.layouts.get(gpu)
    if layout and layout.slices:
        return Reading(binding_id, counter_mj, list(_instances(node, gpu, occupants, is_tested, now)))
    loads = _loads(occupants, is_tested)
    if not loads and _has_unclaimed_memory(node, gpu, now):
        loads = {UNKNOWN_ACCOUNT: 1}
    percent = node.latest(gpu.entity, UTILIZATION, now)
    busy = percent if isinstance(percent, str) else percent / 100
    return Reading(binding_id, counter_mj, [Partition(1, busy, loads, _unmatched(occupants))])


def _has_unclaimed_memory(node: Node, gpu: Gpu, now: float) -> bool:
    values = {field: node.latest(gpu.entity, field, now) for field in (PROCESSES.id, *WATCH.fields, *CARD_FACTS.fields)}
    used = values[occupancy.USED]
    free = values[FREE]
    if isinstance(used, str) or isinstance(free, str):
        return False
    return bool(occupancy.unclaimed_mib(values | {occupancy.TOTAL: used + free, occupancy.MIG: 0}))


def _instances(node: Node, gpu: Gpu, occupants: Sequence[Occupant], is_tested: bool, now: float) -> Iterator[Partition]:
    sizes = {each.entity: _slices(each) for each in node.instances.of[gpu] if each.entity.kind == GPU_INSTANCE}
    whole = max(node.instances.layouts[gpu].capacity, sum(sizes.values()))
    by_entity: dict[Entity, list[Occupant]] = {entity: [] for entity in (gpu.entity, *sizes)}
    for occupant in occupants:
        by_entity[occupant.entity].append(occupant)
    for entity, size in sizes.items():
        # Whoever has the whole card, or is in no instance that is known, has the instances that nobody else has.
        loads = _loads(by_entity[entity], is_tested) or _loads(by_entity[gpu.entity], is_tested)
        yield Partition(size / whole, node.latest(entity, INSTANCE_ACTIVITY, now), loads, _unmatched(by_entity[entity]))


def _slices(instance: Instance) -> int:
    found = re.search(r"(\d+)g\.", instance.profile)
    return int(found[1]) if found else 1


def _loads(occupants: Sequence[Occupant], is_tested: bool) -> dict[Account, float]:
    loads: dict[Account, float] = {}
    running = set()
    for occupant in occupants:
        payers = _payers(occupant, occupants, is_tested)
        for account in payers:
            loads.setdefault(account, 0)
            if occupant.process:
                running.add(account)
                loads[account] += (occupant.process.sm_percent or 0) / len(payers)
    return loads if any(loads.values()) else {account: account in running for account in loads}


def _payers(occupant: Occupant, occupants: Iterable[Occupant], is_tested: bool) -> Collection[Account]:
    account = _account(occupant.tenant)
    if is_tested and (occupant.is_system or account is UNKNOWN_ACCOUNT):
        return (SYSTEM_ACCOUNT,)
    if occupant.is_system:
        return ()
    if occupant.tenant.is_mps_server:  # NVML gives it its clients' load.
        return _clients(occupant.tenant, occupants) or (account,)
    return (account,)


def _clients(server: Tenant, occupants: Iterable[Occupant]) -> set[Account]:
    """Only root's server takes other users' processes."""
    running = (each for each in occupants if each.process and not (each.is_system or each.process.is_graphics_only))
    tenants = (each.tenant for each in running if not each.tenant.is_mps_server)
    return {_account(tenant) for tenant in tenants if server.uid in (0, tenant.uid)}


def _unmatched(occupants: Iterable[Occupant]) -> set[Account]:
    return {_account(each.tenant) for each in occupants if each.is_unmatched}


@lru_cache(maxsize=1024)
def _account(tenant: Tenant) -> Account:
    pod = tenant.pod and f"{tenant.namespace}/{tenant.pod}"
    container = f"{pod}/{tenant.container}" if pod and tenant.container else tenant.container
    names = (tenant.user, tenant.job, container, pod, tenant.namespace)
    if not any(names):
        return UNKNOWN_ACCOUNT
    return Account._make((*map(stored_name, names), NO_UID if tenant.uid is None else tenant.uid))

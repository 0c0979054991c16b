"""Holds what the engine has against what the model expects."""

from math import inf

from hostengine.core.entity import GPU
from hostengine.core.fields import Missing
from hostengine.modules import health
from hostengine.modules.health.documents import WATCHES
from hostengine.modules.policy import POLICIES
from tests.core.bench import TEMP
from tests.model.model.entities import is_port
from tests.model.model.gpus import BUILT_IN, PORT_STATE, SWITCH_BOUND
from tests.model.world import ENERGY, UTILIZATION


def compare_gpus(rig, model):
    listed = [
        (gpu.id, gpu.uuid, gpu.binding.bus_id, gpu.state if gpu.is_attached else gpu.reason)
        for gpu in rig.gpus.values()
    ]
    assert listed == [
        (gpu.id, gpu.uuid, gpu.slot, gpu.reason if gpu.stay is None else gpu.state) for gpu in model.gpus.values()
    ]


def compare_entities(rig, model):
    node, entities = rig.node, model.entities
    others = [known for known in node.known if known.entity.kind != GPU]
    assert {known.name: known.state for known in others} == entities.listed
    assert node.definitions.remembered.keys() == entities.remembered_names
    for known in others:
        field, values = (PORT_STATE, (1, 4)) if is_port(known.name) else (SWITCH_BOUND, (0, 1))
        read_each_s, wanted_s = node.intervals(known.entity).get(field, inf), model.interval(known.name)
        if wanted_s:
            assert read_each_s <= wanted_s
        elif not model.is_all_watched and not any(model.health.values()):
            assert read_each_s == inf
        value = node.latest(known.entity, field, rig.now)
        assert isinstance(value, Missing) or value == values[entities.is_up(known.name)]


def compare_declarations(rig, model):
    node = rig.node
    stored = node.definitions
    assert (stored.is_driver_detached, stored.slots) == (model.is_driver_detached, model.remembered)
    assert stored.groups.keys() == model.groups.keys()
    for group in (*BUILT_IN, *model.groups):
        present = node.entities(group)
        assert [node.registry.gpus[each].id for each in present if each.kind == GPU] == [
            gpu.id for gpu in model.members(group)
        ]
        assert {each.path for each in present if each.kind != GPU} == model.others(group)
    for group in stored.groups.values():
        assert set(group.members) == model.groups[group.id]
    watches = {w.id: (w.group, *w.fields, w.interval_s) for w in stored.watches.values()}
    assert watches == {number: watch[:3] for number, watch in model.watches.items()}
    policies = {group: {c.name for c in declared.conditions} for group, declared in stored.rows(POLICIES).items()}
    assert policies == {group: names for group, names in model.policies.items() if names}
    watched = {group: set(declared.systems) for group, declared in stored.rows(WATCHES).items()}
    assert watched == {group: systems for group, systems in model.health.items() if systems}


def compare_values(rig, model):
    fields = (TEMP, ENERGY, UTILIZATION)
    for gpu in model.gpus.values():
        assert rig.samples(gpu.id, ENERGY) == model.history(gpu, ENERGY, rig.now)
    compare_latest(rig, model, fields)
    if (main := rig.supervisor.main) and not main.stopped_at:
        for slot, intervals in rig.node.orders(main).items():
            assert {field: intervals[field] for field in fields if field in intervals} == model.wanted(slot)


def compare_latest(rig, model, fields):
    now = rig.now
    for gpu in model.attached:
        for field in fields:
            value = rig.node.latest(rig.gpus[gpu.id].entity, field, now)
            assert (None if isinstance(value, Missing) else value) == model.value(gpu, field, now)


def compare_health(rig, model):
    is_loading = rig.supervisor.status.reason == "starting" or rig.node.host.module_state == "coming"
    failures = model.node_failures(is_loading)
    standing = {incident.rule for incident in rig.health.of([None])}
    if rig.supervisor.status.reason == "starting":  # What the last engine found stands until the attach is tried.
        failures |= standing & {"driver_unusable"}
    # When a reset counts as overdue is left open.
    failures |= standing & {f"reset_unfinished:{slot}" for slot in model.resets if slot not in model.bound}
    assert standing == failures
    awaited = {gpu.id for gpu in rig.node.inventory.awaited}
    for group in (group for group, systems in model.health.items() if systems):
        report = health.report(rig.node, rig.health, group)
        expected = model.incidents(group, rig.now) | {(None, failure, "failure") for failure in failures}
        found = {(i["gpu"], i["rule"], i["severity"]) for i in report["incidents"] if not _is_of_other(i)}
        # Heat takes a moment to show, and alarms.py checks it. Values that are yet to be read are a warning.
        at_once = {i for i in found if i[1] != "gpu_overheated" and not i[1].endswith("_data")}
        assert {i for i in at_once if i[0] not in awaited} == expected
        assert (report["overall"] == "failure") == any(i["severity"] == "failure" for i in report["incidents"])
        assert model.has_any(group) or report["overall"] != "healthy" or model.entities.listed
        if any(model.entities.listed[name] == "lost" for name in model.others(group)):
            assert report["overall"] == "failure", "a group passes though a member is missing"


def _is_of_other(incident):
    return incident["entity"] and incident["gpu"] is None

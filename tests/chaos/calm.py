"""Once nothing more is done to it, the engine must come to agree with the machine, sick and missing cards included."""

import time

from hostengine.core.host import parse_bus_id
from tests.chaos.rig import SLOTS
from tests.harness import until

PATIENCE_S = 60
STATES = {None: "ok", "lost": "lost", "crash": "lost", "hang": "hung"}
SERIES = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_PROF_GR_ENGINE_ACTIVE")


class Calm:
    def __init__(self, rig, ledgers):
        self._rig, self._ledgers = rig, ledgers
        self._seq = 0  # Of the last event at the last calm.

    def check(self):
        rig, acknowledged = self._rig, [ledger.acknowledged for ledger in self._ledgers]
        rig.say("calm")
        rig.disk.free()
        if True in rig.may_be_detached:
            rig.client.attach_driver()
            rig.may_be_detached = {False}
        until(lambda: {} if rig.is_ending.is_set() else self._differences(acknowledged), {}, PATIENCE_S, pause_s=0.5)
        events = rig.client.events(since=self._seq)
        xids = sum(event["kind"] == "xid" for event in events)
        assert rig.xids_in_reach <= xids <= rig.xids_raised, f"{rig.xids_raised} XIDs made {xids} events"
        self._seq, rig.xids_raised, rig.xids_in_reach = events[-1]["seq"] if events else self._seq, 0, 0
        rig.unsettled_until = {uuid: min(end, time.monotonic()) for uuid, end in rig.unsettled_until.items()}
        rig.count("agreements with the machine")

    def _differences(self, acknowledged):
        facts = [*self._of_cards(), *self._of_node()]
        facts += [
            ("changes are taken", new.acknowledged > old, True)
            for new, old in zip(self._ledgers, acknowledged, strict=True)
        ]
        return {what: f"{shown}, and not {true}" for what, shown, true in facts if shown != true}

    def _of_cards(self):
        """A subject, what the engine shows of it, and what is so."""
        rig, machine = self._rig, self._rig.machine
        cards, gpus = {parse_bus_id(card.address): card for card in machine.world.cards}, rig.client.gpus()
        drivers = {bus_id: machine.driver_of(card) for bus_id, card in cards.items()}
        bound = {bus_id: card for bus_id, card in cards.items() if drivers[bus_id] == "nvidia"}
        well = {card.uuid: (b, card.minor, index) for index, (b, card) in enumerate(bound.items()) if not card.fault}
        attached = [gpu for gpu in gpus if gpu["state"] != "detached"]

        states = [(bus_id, STATES[card.fault]) for bus_id, card in bound.items()]
        yield "states", sorted((gpu["pci_bus_id"], gpu["state"]) for gpu in attached), states
        places = {gpu["uuid"]: (gpu["pci_bus_id"], gpu["minor"], gpu["index"]) for gpu in gpus if gpu["state"] == "ok"}
        yield "places", places, well
        yield "group 0", rig.client.group(0)["entities"], [f"gpu:{gpu['id']}" for gpu in attached]
        yield "slots", {slot["pci_bus_id"]: slot["driver"] for slot in rig.client.slots() if slot["present"]}, drivers
        for gpu in (gpu for gpu in gpus if gpu not in attached and gpu["reason"] != "replaced"):
            reason = {None: "unbound", "nvidia": "unbound"}.get(d := drivers.get(gpu["pci_bus_id"], "vanished"), d)
            yield f"why GPU {gpu['id']} is detached", gpu["reason"], reason
        for name in SERIES:
            yield name, {sample.labels["UUID"] for sample in rig.engine.series(name)}, set(well)
        if len(well) == len(bound):  # A card that cannot be opened may be a member.
            yield "pending members", [member for group in rig.client.groups() for member in group["pending"]], []

    def _of_node(self):
        rig, world, node = self._rig, self._rig.machine.world, self._rig.client.node()
        empty_slots = len(SLOTS) - len(world.cards)
        yield "driver", rig.client.driver(), {"state": "attached", "version": world.module, "reason": None}
        yield "problems", [problem["kind"] for problem in node["problems"]], ["slot_empty"] * empty_slots
        yield "storage", (node["storage_error"], node["damaged_files"]), (None, [])
        xids = sum(event["kind"] == "xid" for event in rig.client.events(since=self._seq))
        yield "the journal has every XID", xids >= rig.xids_in_reach, True

"""For each operation a request that succeeds, with all that it names. A new route needs its query or body here."""

from contextlib import suppress
from itertools import count, cycle

from dcgmi_py import Refused
from tests.harness import POWER, TEMP, until

PLAIN, DIVIDED, FAULTY, SPARE = 0, 1, 2, 4  # Slots.
MARK = 2**40
QUICK = {"time_to_run": 0}


class Scene:
    def __init__(self, engine, webhook):
        self._engine, self._client, self._machine = engine, engine.client, engine.machine
        self._webhook, self._names = webhook, (f"name-{number}" for number in count())
        self._fields = cycle([TEMP, POWER, "DCGM_FI_DEV_NAME", "DCGM_FI_DEV_XID_ERRORS"])
        self._fatal_xids = iter([46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158, 169, 171, 172, 175])
        self._machine.set_layout(DIVIDED, [("3g.40gb", 2)])
        self._machine.raise_xid(FAULTY, 48)
        self._client.watch_processes()
        with self._machine.job(PLAIN):
            self._recorded_pid = until(lambda: self._client.processes()[PLAIN]["processes"])[0]["pid"]
            until(lambda: engine.send("GET", f"/v1/processes/{self._recorded_pid}").is_success)
        until(self._client.instances)
        until(self._client.incidents)

    def good_request(self, operation):
        name = operation.definition.raw["operationId"]
        driver = self._machine.driver_of(self._machine.world.cards[PLAIN])
        if name == "hand_over" and driver == "nvidia":  # Fabric Manager would keep it.
            self._client.unbind(PLAIN)
        elif name != "hand_over" and driver == "vfio-pci":
            self._client.take_back(PLAIN)
        path = {parameter.name: getattr(self, f"_{parameter.name}")() for parameter in operation.path_parameters}
        if name == "finish_lease":
            self._client.start_lease(path["lease"], 0, [1], None)
            until(lambda: self._client.leases()[0]["phase"], "measured")
        if name == "approve_repair" and self._client.repair(path["repair"])["ended"] is None:
            self._client.cancel_repair(path["repair"])
        if name == "forget_entity":
            path["entity"] = "pci:*"
        if name == "enforce_config":
            self._client.set_config(path["group"], {"power_limit_w": 400})
        return {"path": path, "query": self._query(name), "headers": {}, "body": self._body(name)}

    def tidy(self):
        """Undoes what would have later requests refused, or keep the machine busy."""
        client = self._client
        for diagnostic in client.diagnostics():
            if diagnostic["state"] == "running":
                client.stop_diagnostic(diagnostic["id"])
        self._end_maintenances()
        if client.driver()["state"] == "detached":
            client.attach_driver()
        for slot in client.slots():
            if slot["present"] and not slot["driver"]:
                client.bind(slot["pci_bus_id"])
        for reservation in client.reservations():
            with suppress(Refused):  # Its time may be over by now.
                client.end_reservation(reservation["id"])
        for watch in client.watches()[:-1]:
            client.delete_watch(watch["id"])
        for job in client.jobs()[:-3]:
            client.delete_job(job["id"])
        for group in client.groups()[1:-3]:
            client.delete_group(group["id"])

    def _end_maintenances(self):
        last = [event["data"] for event in self._engine.events("maintenance")][-1:]
        if last and last[0]["state"] in ("running", "waiting"):
            until(lambda: self._client.release_maintenance(last[0]["id"])["phase"], "over")

    def _query(self, name):
        return {
            "attach_driver": {"wait_s": 1},
            "detach_driver": {"wait_s": 1},
            "get_entity_readings": {"fields": [TEMP, 8100]},
            "get_readings": {"fields": [TEMP, "DCGM_FI_DEV_NAME"]},
            "get_selection": {"count": 1, "by": "load", "group": 0, "capability": "8.0", "reserved": ["GPU-0"]},
            "list_events": {"since": 1},
            "list_entity_samples": {"since": 1.5},
            "list_samples": {"since": 1.5},
            "remove_from_group": {"entities": [f"gpu:{PLAIN}"]},
            "stream_events": {"since": 1},
            "stream_samples": {"fields": [TEMP], "entities": [f"{DIVIDED}/*", "{0-1}"], "interval_s": 1},
        }.get(name, {})

    def _body(self, name):
        operation = {"timeout_s": 60, "force": True}
        return {
            "acknowledge": {"note": "seen"},
            "add_to_group": {"entities": [FAULTY, f"{DIVIDED}/*/*"]},
            "begin_maintenance": {"mark": MARK, "drain": False, "services": False, "wait_s": 1},
            "bind": operation,
            "cancel_repair": {"resume": False},
            "create_field_group": {"name": next(self._names), "fields": [TEMP, "DCGM_FI_DEV_NAME"]},
            "create_group": {"name": next(self._names), "entities": [PLAIN, f"{DIVIDED}/1"]},
            "create_watch": {"group": 0, "fields": [TEMP], "interval_s": 1, "max_age_s": 60},
            "finish_lease": {"blames": [{"gpu": PLAIN, "kind": "slow_node", "message": "slow"}]},
            "finish_maintenance": {"exit_code": 0},
            "hand_over": operation | {"wait_s": 0},
            "inject": {"value": 90, "duration_s": 5},
            "reserve": {"count": 1, "by": "load", "shared": True, "min_free_mib": 1, "hold_s": 60},
            "reset": operation,
            "select": {"count": 1, "by": "topology", "group": 0},
            "set_config": {
                "ecc_mode": True,
                "power_limit_w": 400,
                "application_clocks_mhz": [0, 0],
                "compute_mode": "default",
                "locked_clocks_mhz": [600, 1200],
            },
            "set_health_watch": {"systems": ["all"], "interval_s": 5},
            "set_policy": {
                "conditions": {"max_power_w": 1, "max_retired_pages": 5, "thresholds": [{"field": TEMP, "above": 1}]},
                "actions": [{"type": "webhook", "url": self._webhook}],
                "clear_after_s": 1,
            },
            "start_diagnostic": {
                "level": 1,
                "entities": [PLAIN],
                "parameters": {"software.expected_pci_width": 16, "skip_device_test": False},
                "models": {"2330": {"pcie.is_allowed": "false"}},
                "timeout_s": 60,
                "ignored_errors": {"0": [29]},
                "ignored_clock_events": 8,
            },
            "start_job": {"id": next(self._names), "group": 0},
            "start_lease": {"node": 0, "gpus_per_node": [1]},
            "stop_diagnostic": {"reason": "enough"},
            "take_back": operation | {"wait_s": 0},
            "take_lease": {"coordinator": "node1", "entities": [PLAIN], "parameters": QUICK, "ttl_s": 60},
            "unbind": operation,
            "watch_processes": {"interval_s": 1},
        }.get(name)

    # A value for each parameter of a path, by its name.

    def _card(self):
        return PLAIN

    def _diagnostic(self):
        return self._client.start_diagnostic(1, entities=[PLAIN])["id"]

    def _entity(self):
        return self._client.entities()[-1]["name"]

    def _field(self):
        return next(self._fields)

    def _field_group(self):
        return self._client.create_field_group(next(self._names), [TEMP])["id"]

    def _gpu(self):
        return PLAIN

    def _group(self):
        group = self._client.create_group(next(self._names), [PLAIN])["id"]
        self._client.set_health_watch(group, ["all"])
        return group

    def _incident(self):
        return until(self._client.incidents)[0]["id"]

    def _job(self):
        return self._client.start_job(next(self._names))["id"]

    def _lease(self):
        return self._client.take_lease("node1", entities=[PLAIN], parameters=QUICK, ttl_s=300, force=True)["id"]

    def _maintenance(self):
        """One that is over will do, and saves a detach for each request."""
        events = self._engine.events("maintenance")
        return events[-1]["data"]["id"] if events else self._client.begin_maintenance(MARK, wait_s=0)["id"]

    def _recording(self):
        return until(self._client.recordings)[-1]["id"]

    def _pci_bus_id(self):
        uuid = self._machine.add("h100", SPARE).uuid
        (slot,) = until(lambda: [slot for slot in self._client.slots() if slot["uuid"] == uuid])
        self._machine.remove(SPARE, 30)
        until(lambda: slot | {"present": False, "driver": None} in self._client.slots())
        return slot["pci_bus_id"]

    def _pid(self):
        return self._recorded_pid

    def _repair(self):
        """An open one. The operator's drain keeps it from doing anything."""
        latest = until(self._client.repairs)[-1]
        if latest["ended"] and latest["holds_node"]:
            self._client.approve_repair(latest["id"])
        elif latest["ended"]:
            for incident in self._client.incidents():  # While a cancelled one's fault stands, its GPU gets no other.
                if incident["gpu"] == FAULTY:
                    self._client.acknowledge(incident["id"])
            self._machine.raise_xid(FAULTY, next(self._fatal_xids))
        until(lambda: self._client.repairs()[-1]["needs_person"])
        return self._client.repairs()[-1]["id"]

    def _reservation(self):
        return self._client.reserve(1, shared=True, hold_s=60)["id"]

    def _watch(self):
        return self._client.create_watch(0, [TEMP], interval_s=1, max_age_s=60)["id"]

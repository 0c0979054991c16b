"""After any history, a restart or `kill -9` leaves the API and /metrics as they were, and so the alerts."""

import random
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dcgmi_py import Refused
from hostengine.sim import SimulationError
from tests.harness import until

ROUTES = ("gpus", "slots", "groups", "watches", "incidents", "groups/0/policy", "groups/0/health/watch")
# These tell of the process itself, or of its samples.
OF_THE_PROCESS = ("start_time_seconds", "sampling_lag_seconds", "last_sample_time_seconds", "history_bytes")
OF_THE_PROCESS += ("part_duration_seconds", "part_success")
NEWS = ("health_incident", "health_cleared", "node_problem", "policy_violation", "policy_cleared", "gpu_detached")


def acknowledge(engine, slot):
    for incident in engine.client.incidents()[:1]:
        engine.client.acknowledge(incident["id"])


HAPPENINGS = [
    lambda engine, slot: engine.machine.raise_xid(slot, 48),
    lambda engine, slot: engine.machine.raise_xid(slot, 63),
    lambda engine, slot: engine.machine.set_value(slot, "temperature", 99),
    lambda engine, slot: engine.machine.set_value(slot, "links_down", 2),
    lambda engine, slot: engine.machine.set_fault(slot, "lost"),
    lambda engine, slot: engine.machine.unbind(slot, 30),
    lambda engine, slot: engine.machine.remove(slot, 30),
    lambda engine, slot: engine.send("PUT", "/v1/groups/0/config", json={"power_limit_w": 400}),
    lambda engine, slot: engine.client.create_group("team", [0, slot or 1]),
    acknowledge,
]


def seen(engine):
    answers = {route: engine.http.get(f"/v1/{route}").json() for route in ROUTES}
    answers["incidents"] = sorted(
        (each["id"], each["severity"], each["since"], each["action"], bool(each["acknowledged"]))
        for each in answers["incidents"]
    )
    answers["targets"] = [engine.http.get(f"/v1/gpus/{gpu}/config").json().get("target") for gpu in range(4)]
    answers["news"] = [event["seq"] for event in engine.client.events() if event["kind"] in NEWS]
    for family in text_string_to_metric_families(engine.scrape()):
        is_own = family.name.startswith("hostengine_") and not family.name.endswith(OF_THE_PROCESS)
        if family.type == "gauge" and (is_own or family.name == "DCGM_FI_DEV_XID_ERRORS"):
            answers[family.name] = sorted((sorted(sample.labels.items()), sample.value) for sample in family.samples)
    return answers


def settled(engine):
    """What is seen, once each healthy GPU has been read for longer than a health watch's interval without a change."""
    views = []

    def has_lasted():
        times = [sample.value for sample in engine.series("hostengine_last_sample_time_seconds")]
        if not times:  # The engine serves before a slow driver has attached.
            return False
        view = seen(engine)
        if not views or views[0][1] != view:
            views[:] = [(max(times), view)]
        return max(times) > views[0][0] + 6

    until(has_lasted, seconds=90)
    return views[0][1]


@pytest.mark.parametrize(("seed", "end"), [(1, "kill"), (2, "stop"), (3, "kill")])
def test_a_restart_changes_nothing(server, seed, end):
    chance = random.Random(seed)
    server.cli("policy", "--set", "0,0", "-T", 95, "-x")
    for happen in chance.sample(HAPPENINGS, 8):
        with suppress(Refused, SimulationError):  # As for a card that has gone by now.
            happen(server, chance.randint(1, 3))
    before = settled(server)
    assert before["incidents"]
    getattr(server, end)()
    assert settled(server.start()) == before


def test_a_reset_puts_back_a_member_that_is_a_mig_instance(server):
    server.sim("mig", 2, "3g.40gb:3,1g.10gb")
    instance = until(lambda: server.client.instances())[0]["entity"]
    group = server.client.create_group("team", [0, instance])["id"]
    server.cli("set", "--reset", 2)
    until(lambda: server.client.group(group)["entities"], ["gpu:0", instance])


def test_a_gpu_whose_target_prohibits_work_is_not_chosen_just_after_a_restart(server):
    server.sim("persistence", "off")
    server.cli("config", "--set", "-c", 1)
    server.stop()
    assert server.start().send("POST", "/v1/selections", json={"count": 1}).status_code == 409

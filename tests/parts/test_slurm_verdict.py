"""What the Slurm hooks make of the engine's answers."""

from unittest.mock import Mock

import pytest

from dcgmi_py.slurm.verdict import Verdict, on_job, on_node


def test_a_host_that_the_engine_cannot_read_is_unknown_health_and_no_failure():
    incident = {"rule": "host_unreadable", "severity": "failure", "injected": False, "message": "no sys/"}
    client = Mock()
    client.driver.return_value = {"state": "attached"}
    client.gpus.return_value = client.repairs.return_value = []
    client.node_health.return_value = {"incidents": [incident], "unchecked": []}
    verdict = on_node(client, Mock())
    assert verdict.objection(is_strict=False) is None
    assert verdict.objection(is_strict=True) == "health is unknown: no sys/"


def test_a_prolog_waits_for_declared_settings_but_not_for_ever(monkeypatch):
    incident = {"rule": "settings_pending", "severity": "warning", "injected": False, "message": "not yet made"}
    pending = {"incidents": [incident], "unchecked": []}
    client = Mock()
    client.driver.return_value = {"state": "attached"}
    client.gpus.return_value = client.repairs.return_value = []
    client.node_health.side_effect = [pending, {"incidents": [], "unchecked": []}, pending]
    assert on_job(client, Mock()).objection(is_strict=True) is None
    monkeypatch.setattr("dcgmi_py.slurm.verdict.SETTINGS_WAIT_S", 0)
    assert on_job(client, Mock()).objection(is_strict=True) == "health is unknown: not yet made"


@pytest.mark.parametrize("rules", [("xid_48", "recovery_action"), ("recovery_action", "xid_48")])
def test_the_reason_names_the_xid_whichever_came_first(rules):
    verdict = Verdict()
    failure = {"severity": "failure", "entity": None, "acknowledged": None}
    verdict.failures = [failure | {"id": rule, "rule": rule, "message": rule} for rule in rules]
    assert verdict.objection(is_strict=False) == "xid_48 (and 1 more)"

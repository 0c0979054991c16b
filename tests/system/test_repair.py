"""The repair's options, command and series, beside a Slurm whose one node an operator has drained."""

import json

import pytest

from tests.harness import command, drained_slurm, run, until


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--repair", "reset"], "{}", "needs --scheduler"),
        (["--scheduler", "slurm", "--simulate"], "{}", "needs --node-name"),
        (["--node-name", "n[1-9]"], "{}", "not the name of one node"),
        ([], "repair: reset", "is a flag"),
        ([], "repair: {breaker_percent: 101}", "repair.breaker_percent"),
        ([], "repair: {evict_after_s: }", "repair.evict_after_s"),
    ],
)
def test_bad_options_are_refused(tmp_path, flags, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in run([command("hostengine"), "--check", "--config", tmp_path / "config.yaml", *flags], 2).stderr


def test_a_repair_is_listed_explained_cancelled_and_approved(prepare, tmp_path):
    def needed():
        return [each.labels["reason"] for each in engine.series("hostengine_repair_needs_person") if each.value]

    flags, wrapper = drained_slurm(tmp_path)
    engine = prepare(*flags, wrapper=wrapper).start()
    until(engine.reporting, [0, 1, 2])
    assert engine.cli("repair").stdout == "There has been no repair.\n"
    assert (needed(), engine.value("hostengine_repair_holds_node")) == ([], 0)
    engine.machine.raise_xid(1, 48)
    until(needed, ["operator"])
    assert "waiting (operator)" in engine.cli("repair").stdout
    explained = engine.cli("repair", "explain").stdout
    assert all(text in explained for text in ("1:xid_48", "drained the node: fans", "repair approve 1"))
    assert engine.http.post("/v1/repairs/1/cancel").status_code == 401
    assert "cancelled, still out" in engine.cli("repair", "cancel", 1).stdout
    assert (needed(), engine.value("hostengine_repair_holds_node")) == (["cancelled"], 1)
    assert json.loads(engine.cli("repair", "approve", 1, "--format", "json").stdout)["id"] == 2
    engine.cli("repair", "cancel", 2, "--resume")
    assert [each["holds_node"] for each in engine.client.repairs()] == [False, False]
    assert engine.value("hostengine_scheduler_failing") == 0

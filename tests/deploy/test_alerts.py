"""The alert rules under promtool, and their routing in a real Alertmanager."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import yaml

from hostengine.export import (
    engine_metrics,
    module_metrics,
    page,
    repair_metrics,
    runbook,
    tenant_metrics,
    usage_metrics,
)
from tests.harness import PROJECT, free_address, needs, run, until

GRAFANA = PROJECT / "grafana"
RULES = [rule for group in yaml.safe_load((GRAFANA / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
EXPORTED = {
    metric.name
    for metric in (
        *engine_metrics.METRICS,
        *usage_metrics.METRICS,
        *module_metrics.METRICS,
        *repair_metrics.METRICS,
        *tenant_metrics.METRICS,
        *page.METRICS,
    )
}
TARGET = {"job": "gpus", "instance": "n1:9400", "cluster": "east"}
GPU = {"gpu": "2", "UUID": "GPU-2", "pci_bus_id": "00000000:3A:00.0"}
OTHER_GPU = {"gpu": "3", "UUID": "GPU-3", "pci_bus_id": "00000000:5D:00.0"}
ALWAYS, A_WHILE = "1x200", "_x5 1x29 stale"  # A value is one minute.


def series(name, values, **labels):
    text = ", ".join(f'{key}="{value}"' for key, value in (TARGET | labels).items())
    return {"series": f"{name if name == 'up' else f'hostengine_{name}'}{{{text}}}", "values": values}


def finding(rule, values=A_WHILE, severity="failure", **labels):
    return series("finding", values, rule=rule, severity=severity, advice=f"Mend {rule}", **labels)


def engine(values, started=1, **labels):
    """While it is scraped."""
    return [
        series("up", values, **labels),
        series("info", values, version="1", simulated="false", **labels),
        series("start_time_seconds", values.replace("1x", f"{started}x"), node_name="n1", **labels),
    ]


def driver(state, values=ALWAYS):
    return series("driver_state", values, state=state)


# Each has its series, and all the alerts that fire at some minutes.
CASES = {
    "a well node": (
        [*engine(ALWAYS), driver("attached"), series("kernel_log_readable", ALWAYS), series("store_failing", "0x200")],
        {60: []},
    ),
    "two broken GPUs, one with two incidents": (
        [finding("xid_79", **GPU), finding("no_answer", **GPU), finding("nvlink_down", **OTHER_GPU)],
        {4: [], 7: ["GpuFailure", "GpuFailure"], 50: []},
    ),
    "a GPU that is lost for a moment": ([finding("no_answer", "_ 1 stale", **GPU)], {1: [], 2: [], 3: []}),
    "a restart of five minutes into a new pod": (
        [finding("xid_48", "1x5 stale", pod="a", **GPU), finding("xid_48", "_x11 1x20", pod="b", **GPU)],
        {minute: ["GpuFailure"] for minute in range(2, 20)},
    ),
    "two failures of the node": ([finding("driver_fatal"), finding("too_few_gpus")], {10: ["NodeFailure"], 50: []}),
    "a switch and two ports": (
        [finding("missing", entity=entity) for entity in ("nvswitch:0000:c1:00.0", "port:mlx5_0/1", "port:mlx5_1/1")],
        {6: [], 10: ["NodeFailure"] * 3, 50: []},
    ),
    "a refused reload": ([series("config_outdated", A_WHILE, reason="refused")], {15: ["ConfigOutdated"], 50: []}),
    "no driver": ([finding("no_driver")], {20: [], 30: ["DriverMissing"], 50: []}),
    "warnings": (
        [
            finding("gpu_hot", severity="warning", **GPU),
            finding("a_new_rule", severity="warning", **GPU),
            finding("state_lost", severity="warning"),
        ],
        {10: ["GpuWarning", "GpuWarning", "NodeWarning"], 50: []},
    ),
    "an engine that is down": (
        [*engine("1x5 stale _x20 1x20")[1:], series("up", "1x5 0x20 1x20")],
        {10: [], 20: ["EngineDown"], 30: []},
    ),
    "a target that has left discovery": (engine("1x5 stale"), {10: [], 20: ["EngineDown"], 190: ["EngineDown"]}),
    "a target that is no engine": ([series("up", "0x60")], {30: []}),
    "a pod that another follows at a new address, and then none": (
        [*engine("1x5 stale", pod="a"), *engine("_x8 1x30 stale", started=2, instance="n1-new:9400", pod="b")],
        {30: [], 60: ["EngineDown"]},
    ),
    "an engine that is down beside a later one of the same name": (
        [*engine("1x5 stale")[1:], series("up", "1x5 0x60"), *engine(ALWAYS, started=2, instance="n2:9400")],
        {30: ["EngineDown"]},
    ),
    "planned downtime": ([*engine("1x5 stale"), driver("detached", "1x5 stale")], {100: [], 140: ["EngineDown"]}),
    "a long detach": (
        [driver("detached"), series("kernel_log_readable", "0x200"), series("config_drift", ALWAYS, **GPU)],
        {100: [], 125: ["DriverLeftDetached"]},
    ),
    "a repair that needs a person, and one that waits for an operator's own drain": (
        [
            series("repair_needs_person", A_WHILE, reason="failed"),
            series("repair_needs_person", ALWAYS, reason="operator"),
        ],
        {15: ["RepairNeedsPerson"], 50: []},
    ),
    "a silent scheduler": (
        [series("scheduler_failing", A_WHILE, scheduler="slurm")],
        {20: ["SchedulerFailing"], 50: []},
    ),
    "a stalled job": ([series("job_stall", A_WHILE, **GPU)], {8: [], 15: ["JobStall"], 50: []}),
    "a failing store": ([series("store_failing", A_WHILE)], {10: ["StoreFailing"], 50: []}),
    "a failing ledger": ([series("usage_store_failing", A_WHILE)], {15: ["UsageStoreFailing"], 50: []}),
    "drift": ([series("config_drift", A_WHILE, setting="power_limit_w", **GPU)], {15: ["ConfigDrift"], 50: []}),
    "a failing action, and one that was given up": (
        [
            series("policy_actions_failing", A_WHILE, type="program"),
            series("policy_actions_total", "0x5 1x60", type="webhook", outcome="dropped"),
        ],
        {12: ["ActionsFailing", "ActionsFailing"], 50: []},
    ),
    "no kernel log": ([driver("attached"), series("kernel_log_readable", "0x60")], {10: ["KernelLogUnreadable"]}),
    "no kernel log, and an incident for that": (
        [
            driver("attached"),
            series("kernel_log_readable", "0x60"),
            series("health_incident", ALWAYS, rule="kernel_log_unreadable"),
        ],
        {10: []},
    ),
    "no kubelet": ([series("source_failing", A_WHILE, source="kubelet")], {20: ["SourceFailing"], 50: []}),
    "samples that stand still": (
        [series("gpu_state", ALWAYS, state="ok", **GPU), series("last_sample_time_seconds", "0+60x9 540x30", **GPU)],
        {9: [], 20: ["GpuSamplesStale"]},
    ),
}


@pytest.fixture
def promtool(tmp_path):
    def check(*tests):
        file = {"rule_files": [str(GRAFANA / "alerts.yml")], "evaluation_interval": "1m"}
        (tmp_path / "test.yml").write_text(yaml.safe_dump(file | {"tests": [{"interval": "1m"} | t for t in tests]}))
        assert "SUCCESS" in run(["promtool", "test", "rules", tmp_path / "test.yml"]).stdout

    return check


@needs("promtool")
@pytest.mark.parametrize("case", CASES)
def test_which_alerts_fire(promtool, case):
    given, expected = CASES[case]
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": names.count(name)} for name in set(names)],
        }
        for minute, names in expected.items()
    ]
    promtool({"input_series": given, "promql_expr_test": checks})


@needs("promtool")
@pytest.mark.parametrize(
    ("instance", "external", "link"),
    [
        ("n1:9500", {}, "http://n1:9500/runbook"),
        ("n1", {}, "http://n1:9400/runbook"),
        ("n1", {"runbook": "https://wiki.example/gpus"}, "https://wiki.example/gpus"),
    ],
)
def test_a_second_incident_joins_the_page_with_its_advice(promtool, instance, external, link):
    def paged(minute, advice):
        annotations = {
            "summary": f"GPU 2 (GPU-2 in slot 00000000:3A:00.0) on {instance} has failed",
            "description": advice,
            "runbook_url": f"{link}#gpufailure",
        }
        alert = {"exp_labels": TARGET | labels | {"severity": "critical"}, "exp_annotations": annotations}
        return {"eval_time": f"{minute}m", "alertname": "GpuFailure", "exp_alerts": [alert]}

    labels = GPU | {"instance": instance}
    given = [finding("xid_48", "1x9 stale", **labels), finding("double_bit_ecc", "_x5 1x4 stale", **labels)]
    both = "double_bit_ecc: Mend double_bit_ecc. xid_48: Mend xid_48. "
    pages = [paged(4, "xid_48: Mend xid_48. "), paged(5, both), paged(15, both)]
    promtool({"input_series": given, "external_labels": external, "alert_rule_test": pages})


@needs("promtool")
def test_a_ticket_has_its_advice_and_a_dead_engine_links_to_a_live_one(promtool):
    def alert(name, labels, **annotations):
        expected = {"exp_labels": TARGET | labels, "exp_annotations": annotations}
        return {"eval_time": "20m", "alertname": name, "exp_alerts": [expected]}

    given = [*engine("1x5 stale"), *engine(ALWAYS, instance="n2:9400")]
    given.append(finding("state_lost", severity="warning", instance="n2:9400"))
    down = alert(
        "EngineDown",
        {"severity": "critical"},
        summary="The engine on n1:9400 does not answer",
        description="Its GPUs are unwatched. Check that the node is up and that the engine runs.",
        runbook_url="http://n2:9400/runbook#enginedown",
    )
    ticket = alert(
        "NodeWarning",
        {"severity": "warning", "rule": "state_lost", "instance": "n2:9400"},
        summary="n2:9400 has the warning state_lost",
        description="Mend state_lost.",
        runbook_url="http://n2:9400/runbook#nodewarning",
    )
    given.append(finding("miswired", entity="pci:0000:c1:00.0", instance="n2:9400"))
    page = alert(
        "NodeFailure",
        {"severity": "critical", "entity": "pci:0000:c1:00.0", "instance": "n2:9400"},
        summary="n2:9400 has a failure of pci:0000:c1:00.0",
        description="miswired: Mend miswired. ",
        runbook_url="http://n2:9400/runbook#nodefailure",
    )
    promtool({"input_series": given, "alert_rule_test": [down, ticket, page]})


@needs("promtool")
def test_alerts_name_the_tenants_of_their_own_gpu(promtool):
    def affected(slot, names):
        labels = f'job="{TARGET["job"]}", instance="{TARGET["instance"]}", pci_bus_id="{slot}", {names}'
        return {"series": f"hostengine_affected_tenant{{{labels}}}", "values": ALWAYS}

    def alert(name, labels, summary, description):
        annotations = {
            "summary": f"GPU 2 (GPU-2 in slot 00000000:3A:00.0) on n1:9400 {summary}",
            "description": description,
            "runbook_url": f"http://n1:9400/runbook#{name.lower()}",
        }
        expected = {"exp_labels": TARGET | GPU | labels, "exp_annotations": annotations}
        return {"eval_time": "20m", "alertname": name, "exp_alerts": [expected]}

    given = [
        finding("xid_48", **GPU),
        finding("hot", severity="warning", **GPU),
        affected(GPU["pci_bus_id"], 'tenant_user="ada", tenant_pod="a", tenant_namespace="team"'),
        affected("00000000:3B:00.0", 'tenant_job="7"'),
    ]
    who = "Affected: user ada pod team/a."
    page = alert("GpuFailure", {"severity": "critical"}, "has failed", f"xid_48: Mend xid_48. {who} ")
    ticket = alert("GpuWarning", {"severity": "warning", "rule": "hot"}, "has the warning hot", f"Mend hot. {who}")
    promtool({"input_series": given, "alert_rule_test": [page, ticket]})


@needs("promtool")
def test_each_entitys_page_has_only_its_own_advice(promtool):
    def page(rule, **labels):
        annotations = {
            "summary": f"n1:9400 has a failure of {labels.get('entity', 'the node')}",
            "description": f"{rule}: Mend {rule}. ",
            "runbook_url": "http://n1:9400/runbook#nodefailure",
        }
        return {"exp_labels": TARGET | labels | {"severity": "critical"}, "exp_annotations": annotations}

    given = [finding("port_down", entity="port:mlx5_0/1"), finding("driver_fatal")]
    pages = [page("port_down", entity="port:mlx5_0/1"), page("driver_fatal")]
    check = {"eval_time": "20m", "alertname": "NodeFailure", "exp_alerts": pages}
    promtool({"input_series": given, "alert_rule_test": [check]})


def test_each_alert_has_a_case_and_a_runbook_entry_and_names_only_metrics_that_exist():
    tested = {name for _, expected in CASES.values() for names in expected.values() for name in names}
    assert tested == {rule["alert"] for rule in RULES}
    for rule in RULES:
        anchor = rule["annotations"]["runbook_url"].rpartition("#")[2]
        assert f'<b id="{anchor}">## {rule["alert"]}</b>' in runbook.page().decode()
        assert [name for name in re.findall(r"hostengine_\w+", rule["expr"]) if name not in EXPORTED] == []


@pytest.fixture
def webhook():
    """Its address, and the path and the alerts of each notification."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts = json.loads(self.rfile.read(int(self.headers["content-length"])))["alerts"]
            received.append((self.path, *(alert["labels"]["alertname"] for alert in alerts)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", received
        server.shutdown()


@needs("prometheus-alertmanager")
def test_each_failure_is_one_page_and_each_warning_one_ticket(spawn, webhook, tmp_path):
    receiver, received = webhook
    config = (GRAFANA / "alertmanager.yml").read_text().replace("127.0.0.1:5001", receiver)
    (tmp_path / "alertmanager.yml").write_text(re.sub(r"group_wait: \w+", "group_wait: 1s", config))
    address = free_address()
    flags = ["--config.file=alertmanager.yml", "--storage.path=data", "--cluster.listen-address="]
    spawn(
        ["prometheus-alertmanager", *flags, f"--web.listen-address={address}"], cwd=tmp_path, stderr=subprocess.DEVNULL
    )

    alerts = [TARGET | rule["labels"] | {"alertname": rule["alert"]} for rule in RULES]
    alerts += [TARGET | GPU | {"alertname": "GpuFailure", "severity": "critical"}]
    alerts += [TARGET | {"alertname": "NodeFailure", "severity": "critical", "entity": "port:mlx5_0/1"}]
    alerts += [TARGET | GPU | {"alertname": "GpuWarning", "severity": "warning", "rule": rule} for rule in "ab"]

    def post():
        try:
            body = [{"labels": labels} for labels in alerts]
            return httpx.post(f"http://{address}/api/v2/alerts", json=body, timeout=30, trust_env=False).is_success
        except httpx.ConnectError:
            return False

    until(post)
    paths = {"critical": "/pages", "warning": "/tickets"}
    until(lambda: sorted(received), sorted((paths[alert["severity"]], alert["alertname"]) for alert in alerts))

"""The alerts and the dashboards, in a real Prometheus that scrapes the simulator."""

import json
import os
import pwd
import re
import runpy
import subprocess
import time

import httpx
import pytest
import yaml

from tests.harness import PROJECT, Engine, command, free_address, needs, until

GRAFANA = PROJECT / "grafana"


@pytest.fixture
def prometheus(spawn, tmp_path):
    """Starts a server on the project's own configuration, and gives a function that queries it."""

    def start(*targets, interval="1s"):
        config = yaml.safe_load((GRAFANA / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": interval, "evaluation_interval": "1s"}
        del config["alerting"]
        config["rule_files"] = [str(GRAFANA / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": list(targets)}]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = free_address()
        url = f"http://{address}/api/v1/query"
        flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        spawn(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL)

        def query(expression, label=None):
            try:
                response = httpx.get(url, params={"query": expression}, timeout=30, trust_env=False)
            except httpx.ConnectError:
                return None
            assert response.status_code in (200, 503), response.text
            found = response.json()["data"]["result"] if response.is_success else None
            return found and sorted(
                each["metric"].get(label, "") if label else float(each["value"][1]) for each in found
            )

        return query

    return start


def test_the_dashboards_are_what_their_generator_writes():
    generated = runpy.run_path(str(GRAFANA / "generate.py"))["files"]()
    assert {path.name: path.read_text() for path in (GRAFANA / "dashboards").iterdir()} == generated


@needs("prometheus")
def test_every_query_of_the_dashboards_has_data(prepare, prometheus, spawn, tmp_path):
    engine = prepare("--names-on-metrics", "--idle-after", "1", preset="h100").start()
    engine.machine.set_value(2, "idle", 1)
    spawn([command("hostengine-sim"), "job", 2, "--state-dir", engine.state_dir], stdout=subprocess.DEVNULL)
    (tmp_path / "other").mkdir()
    unwatched = Engine(tmp_path / "other", "--no-watch-health").start()
    try:
        query = prometheus(engine.metrics_address, unwatched.metrics_address, free_address())
        variables = {"$job": "hostengine", "$instance": engine.metrics_address, "$__interval": "3s"}
        variables |= {"$__range": "1h", "$__rate_interval": "1m"}
        boards = [json.loads(path.read_text()) for path in (GRAFANA / "dashboards").iterdir()]

        def fill(expression):
            return re.sub(r"\$\w+", lambda match: variables[match[0]], expression)

        def marks(name):
            """Those of all dashboards, since the GPUs' first attach."""
            found = [mark["expr"] for board in boards for mark in board["annotations"]["list"] if mark["name"] == name]
            return [
                query(f"max_over_time(({fill(expression)})[{int(time.time() - settled) + 1}s:1s])", "gpu")
                for expression in found
            ]

        until(lambda: len(query("hostengine_gpu_state{state='ok'} offset 6s == 1") or ()), 11, 60)
        settled = time.time()
        assert marks("Detach") == marks("Attach") == marks("XID") == [[]] * 3
        engine.unbind(3)
        until(lambda: (marks("Detach"), marks("Attach")), ([["3"]] * 3, [[]] * 3))
        until(lambda: query('hostengine_gpu_state{state="detached"} offset 4s == 1'))
        engine.bind(3)
        engine.machine.raise_xid(2, 79)
        until(lambda: (marks("Attach"), marks("XID")), ([["3"]] * 3, [["2"]] * 3))

        expressions = [
            fill(target["expr"]) for board in boards for panel in board["panels"] for target in panel["targets"]
        ]
        assert len(expressions) > 20
        until(lambda: [expression for expression in expressions if not query(expression)], [])
        for variable in (each for board in boards for each in board["templating"]["list"] if each["type"] == "query"):
            assert all(query(*re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()))
        until(lambda: query('ALERTS{severity="critical"}', "UUID"), [engine.client.gpu(2)["uuid"]])
        user = pwd.getpwuid(os.getuid()).pw_name
        until(lambda: query('hostengine_usage_gpu_seconds_total{by="user", key!~"[(].*"}', "key"), [user])
        until(lambda: query("hostengine_affected_tenant", "tenant_user"), [user])
        engine.client.detach_driver()
        until(lambda: "DriverLeftDetached" in query("ALERTS", "alertname"))
        assert query("hostengine_finding") == []
    finally:
        unwatched.stop()


@needs("prometheus")
def test_up_stays_1_through_an_unbind_and_an_upgrade(engine, prometheus):
    query = prometheus(engine.metrics_address, interval="4s")  # It is also the time that a scrape may take.

    def sees(gpus, version="580.95.05"):
        until(
            lambda: query(f'count(DCGM_FI_DEV_GPU_TEMP{{DCGM_FI_DRIVER_VERSION="{version}"}})'),
            [gpus] if gpus else [],
            60,
        )

    sees(3)
    engine.sim("unbind", 1)
    sees(2)
    engine.sim("bind", 1)
    sees(3)
    engine.sim("install", "595.45.04")
    until(lambda: query("ALERTS", "alertname"), ["NodeFailure"])
    engine.cli("set", "--detach-driver")
    sees(0)
    assert query('hostengine_driver_state{state="detached"}') == [1]
    engine.sim("upgrade", "595.45.04")
    engine.cli("set", "--attach-driver")
    sees(3, "595.45.04")
    assert query("min_over_time(up[1h])") == [1]
    assert query("count_over_time(up[1h])")[0] >= 5
    assert query("changes(hostengine_start_time_seconds[1h])") == [0]

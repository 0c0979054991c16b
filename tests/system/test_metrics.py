import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.harness import free_address, until

CONFIG = Path(__file__).parents[2] / "grafana/prometheus.yml"


def test_an_h100_has_dcgm_exporters_default_counters(prepare):
    engine = prepare(preset="h100").start(env=os.environ | {"NODE_NAME": 'a "node"\\\n'})
    until(lambda: engine.reporting("DCGM_FI_PROF_DRAM_ACTIVE"), list(range(8)))
    types = dict(line.split()[2:] for line in engine.scrape().splitlines() if line.startswith("# TYPE DCGM"))
    assert len(types) == 24  # The XID's series comes with the first XID, and the driver's version is a label.
    assert [types[f"DCGM_FI_DEV_{name}"] for name in ("POWER_USAGE", "PCIE_REPLAY_COUNTER")] == ["gauge", "counter"]
    assert engine.series("DCGM_FI_DEV_GPU_TEMP")[1].labels == {
        "gpu": "1",
        "UUID": engine.machine.world.cards[1].uuid,
        "pci_bus_id": "00000000:1F:00.0",
        "device": "nvidia1",
        "modelName": "NVIDIA H100 80GB HBM3 (simulated)",
        "Hostname": 'a "node"\\\n',
        "DCGM_FI_DRIVER_VERSION": "580.95.05",
    }


def test_a_field_that_a_card_lacks_has_no_series_and_the_load_moves(engine):
    assert (engine.reporting("DCGM_FI_DEV_ROW_REMAP_FAILURE"), engine.reporting("DCGM_FI_DEV_MEMORY_TEMP")) == ([0], [])
    before = engine.series("DCGM_FI_DEV_POWER_USAGE")
    until(lambda: engine.series("DCGM_FI_DEV_POWER_USAGE") != before)


@pytest.mark.skipif(not shutil.which("prometheus") and not os.environ.get("CI"), reason="needs a Prometheus server")
def test_prometheus_sees_up_stay_1_through_an_unbind_and_an_upgrade(engine, spawn, tmp_path):
    config = CONFIG.read_text().replace("127.0.0.1:9400", engine.metrics_address)
    (tmp_path / "prometheus.yml").write_text(config.replace("scrape_interval: 5s", "scrape_interval: 1s"))
    address = free_address()
    spawn(
        ["prometheus", f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
    )

    def query(expression):
        try:
            response = engine.http.get(f"http://{address}/api/v1/query", params={"query": expression})
        except httpx.ConnectError:
            return None
        return (
            [float(found["value"][1]) for found in response.json()["data"]["result"]] if response.is_success else None
        )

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
    engine.cli("set", "--detach-driver")
    sees(0)
    assert query('hostengine_driver_state{state="detached"}') == [1]
    engine.sim("upgrade", "595.45.04")
    engine.cli("set", "--attach-driver")
    sees(3, "595.45.04")
    assert query("min_over_time(up[1h])") == [1]
    assert query("count_over_time(up[1h])")[0] >= 5
    assert query("changes(hostengine_start_time_seconds[1h])") == [0]

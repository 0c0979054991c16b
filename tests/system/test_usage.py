import csv
import time

import pytest

from dcgmi_py.usage_report import _as_text, _moment
from tests.harness import until


def test_a_mig_card_and_a_detach_in_a_table_and_as_csv(prepare):
    engine = prepare(preset="h100")
    for slot in range(1, 8):
        engine.machine.remove(slot, 5)
    engine.machine.set_layout(0, [("3g.40gb", 1), ("1g.10gb", 1)])
    engine.start()
    with engine.machine.job(0):
        [row] = until(lambda: [row for row in engine.client.usage() if row["kind"] == "tenant"], seconds=30)
    assert row["energy_j"] > 0
    engine.client.detach_driver()
    until(lambda: "(gap: detached)" in [row["key"] for row in engine.client.usage()], seconds=30)
    assert row["key"] in engine.cli("usage", "--since", "1h").stdout
    assert f'key="{row["key"]}"' not in engine.scrape()
    rows = {line["user"]: line for line in csv.DictReader(engine.cli("usage", "--csv").stdout.splitlines())}
    assert float(rows[row["key"]]["gpu_seconds"]) < float(rows["(idle)"]["gpu_seconds"])
    assert rows["(gap: detached)"]["energy_j"] == ""
    engine.stop()
    engine.start()
    assert row["key"] in [each["key"] for each in engine.client.usage()]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"])
def test_no_name_becomes_a_formula(name):
    assert _as_text(name).startswith("'")
    assert _as_text(f"a;{name}").startswith("a;'")
    assert _as_text("ml/train-1") == "ml/train-1"


def test_times_are_local_unless_they_have_an_offset():
    assert _moment("2026-11-01") == time.mktime((2026, 11, 1, 0, 0, 0, 0, 0, -1))
    assert _moment("2026-11-01T05:45+05:45") == _moment("2026-11-01T00:00Z") == _moment("@1793491200")

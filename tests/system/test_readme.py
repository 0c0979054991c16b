"""The README's stories, typed as they stand."""

import os
import re
import subprocess
from pathlib import Path

from tests.harness import PROJECT, command, until


def test_an_upgrade_and_a_repair(prepare, tmp_path):
    engine = prepare(preset="h100").start()
    until(engine.reporting, list(range(8)))
    (tmp_path / "hostengine-simulated").symlink_to(engine.state_dir)
    path = f"{Path(command('dcgmi_py')).parent}:{os.defpath}"
    environment = {"PATH": path, "XDG_STATE_HOME": str(tmp_path), "DCGMI_HOST": engine.address}
    outputs = {}
    for line in re.findall(r"^(?:dcgmi_py|hostengine-sim) [^#\n]*", (PROJECT / "README.md").read_text(), re.M):
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{line}: {done.stdout} {done.stderr}"
        outputs[line.strip()] = done.stdout
    assert "XID 48" in outputs["dcgmi_py health -c"]
    assert "Healthy" in outputs["dcgmi_py health -c --fail-on warning"]
    assert (engine.client.driver()["version"], engine.reporting()) == ("595.45.04", list(range(8)))

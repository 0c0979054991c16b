"""The README's stories, typed as they stand."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.harness import PROJECT, command, until

README = (PROJECT / "README.md").read_text()


def installed_checkout(folder):
    """Its .venv is this one, so that the scripts find nothing left to install."""
    shutil.copytree(PROJECT / "scripts", folder / "scripts")
    (folder / ".venv").mkdir()
    (folder / ".venv/bin").symlink_to(Path(command("hostengine")).parent)
    for name in ("pyproject.toml", ".venv/installed-dev"):
        shutil.copy(PROJECT / "pyproject.toml", folder / name)
    return folder


def test_the_start_an_upgrade_and_a_repair(prepare, tmp_path):
    engine = prepare(preset=None)
    engine.command[0] = re.search(r"^scripts/\w+", README, re.M)[0]
    until(engine.start(cwd=installed_checkout(tmp_path / "checkout")).reporting, list(range(8)))
    (tmp_path / "hostengine-simulated").symlink_to(engine.state_dir)
    path = f"{Path(command('dcgmi_py')).parent}:{os.defpath}"
    environment = {"PATH": path, "XDG_STATE_HOME": str(tmp_path), "DCGMI_HOST": engine.address}
    outputs = {}
    for line in re.findall(r"^(?:dcgmi_py|hostengine-sim) [^#\n]*", README, re.M):
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{line}: {done.stdout} {done.stderr}"
        outputs[line.strip()] = done.stdout
    assert "XID 48" in outputs["dcgmi_py health -c"]
    assert "Healthy" in outputs["dcgmi_py health -c --fail-on warning"]
    assert (engine.client.driver()["version"], engine.reporting()) == ("595.45.04", list(range(8)))

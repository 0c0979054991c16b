import os
import sys
import zipfile
from pathlib import Path

from tests.harness import run, until

PROJECT = Path(__file__).parents[2]


def test_it_runs_from_the_wheel_outside_the_checkout(prepare, tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path], cwd=PROJECT)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site := tmp_path / "site")
    # A package in the working folder must not be what the driver process loads.
    (tmp_path / "pynvml.py").write_text("raise SystemExit('loaded from the working folder')")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run([sys.executable, "-c", "import hostengine; print(hostengine.__file__)"], **outside).stdout
    assert where.startswith(str(site))
    until(prepare().start(**outside).reporting, [0, 1, 2])

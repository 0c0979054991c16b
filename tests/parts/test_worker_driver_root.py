"""A worker's own process on small real libraries. Its CuPy asks for the driver by name, as the real one does."""

import json
import os
import sys

from tests.harness import needs, run

pytestmark = needs("cc")

CUPY = """
import ctypes
raise ImportError([ctypes.CDLL(name).version() for name in ("libcuda.so.1", "libnvidia-ptxjitcompiler.so.1")])
"""
ALL = ("libnvidia-ml", "libcuda", "libnvidia-ptxjitcompiler")


def install(root, version, names):
    (folder := root / "usr/lib64").mkdir(parents=True)
    for name in names:
        words = ["cc", "-shared", f"-Wl,-soname,{name}.so.1", "-xc", "-", "-o", folder / f"{name}.so.{version}"]
        run(words, input=f"int version(void) {{ return {version}; }}")
        (folder / f"{name}.so.1").symlink_to(f"/usr/lib64/{name}.so.{version}")


def finding(folder):
    (folder / "cupy.py").write_text(CUPY)
    order = {"parent": os.getpid(), "cpus": None, "uuid": "GPU-0", "bus_id": "", "peers": []}
    roots = [f"--driver-root={folder / name}" for name in ("operator", "host")]
    done = run([sys.executable, "-m", "hostengine.worker", *roots], input=json.dumps(order), cwd=folder)
    return json.loads(done.stdout.splitlines()[0])


def test_the_first_root_with_a_driver_gives_all_libraries(tmp_path):
    install(tmp_path / "host", 580, ALL)
    assert "[580, 580]" in finding(tmp_path)["message"]
    install(tmp_path / "operator", 595, ALL)
    assert "[595, 595]" in finding(tmp_path)["message"]


def test_a_root_without_cuda_is_not_made_up_for_by_another_version(tmp_path):
    install(tmp_path / "operator", 595, ["libnvidia-ml"])
    install(tmp_path / "host", 580, ALL)
    found = finding(tmp_path)
    assert found["finding"] == "no_cuda"
    assert "libcuda.so.1 was not found beside" in found["message"]

"""Each file in deploy/ before its own checker, and the scripts on the simulator."""

import json
import os
import re
import shutil
import socket
import sys

import pytest
import yaml

from hostengine.options import parse
from tests.harness import PROJECT, can_unshare, command, needs, run, until

DEPLOY = PROJECT / "deploy"


@needs("systemd-analyze")
def test_the_unit(tmp_path):
    text = (DEPLOY / "systemd/hostengine.service").read_text()
    (unit := tmp_path / "hostengine.service").write_text(
        text.replace("/opt/hostengine/bin/hostengine", command("hostengine"))
    )
    assert "hostengine" not in run(["systemd-analyze", "verify", unit]).stderr
    assert "OK" in run(["systemd-analyze", "security", "--offline=true", unit]).stdout.splitlines()[-1]


@needs("shellcheck")
def test_the_slurm_scripts_and_the_installer_are_clean():
    assert run(["shellcheck", *(DEPLOY / "slurm").iterdir(), PROJECT / "scripts/install"]).stdout == ""


def test_the_dockerfile():
    assert run([command("hadolint"), DEPLOY / "Dockerfile"]).stdout == ""


def test_the_manifests():
    done = run([command("kubernetes-validate"), "--strict", *(DEPLOY / "kubernetes").iterdir()])
    assert done.stdout.count("passed") == 5


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_the_compose_file():
    assert "prometheus" in run(["docker-compose", "-f", DEPLOY / "compose.yaml", "config"]).stdout


def test_the_engine_takes_the_flags_that_the_containers_give_it(tmp_path):
    daemons = next(yaml.safe_load_all((DEPLOY / "kubernetes/hostengine.yaml").read_text()))
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["hostengine"]
    for flags in (daemons["spec"]["template"]["spec"]["containers"][0]["args"], service["command"]):
        given = parse([re.sub(r"/host\b", str(tmp_path), flag) for flag in flags])
        assert (given.driver_roots[-1], given.watch_health) == (tmp_path, True)
    assert "ports" not in service


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a private mount namespace")
@pytest.mark.parametrize("kind", ["compose", "kubernetes"])
def test_a_container_cannot_write_to_sysfs_and_shares_the_two_sockets_with_the_host(tmp_path, kind):
    words = ["unshare", "-rm", sys.executable, "-m", "tests.deploy.containers", kind, tmp_path]
    done = run(words, cwd=PROJECT, input=(DEPLOY / "kubernetes/hostengine.yaml").read_text())
    assert json.loads(done.stdout) == {"writable": [], "persistenced_before_it_runs": False, "api_on_the_host": True}


def test_select_and_run_need_only_the_socket(prepare, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "socket"
    engine = prepare("--socket", path).start()
    until(engine.reporting, [0, 1, 2])
    on_the_host = {"DCGMI_HOST": f"unix://{path}"}
    uuid = engine.client.gpu(1)["uuid"]
    assert uuid in run([command("dcgmi_py"), "select", "-i", 1], env=on_the_host).stdout
    assert uuid in run([command("dcgmi_py"), "run", "-i", 1, "--", "/usr/bin/env"], env=on_the_host).stdout


def test_systemd_hears_of_readiness_and_then_again_and_again(prepare, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0hostengine-test-{os.getpid()}")
        systemd.settimeout(30)
        engine = prepare()
        engine.start(env=os.environ | {"NOTIFY_SOCKET": f"@hostengine-test-{os.getpid()}", "WATCHDOG_USEC": "2000000"})
        until(lambda: systemd.recv(99), b"READY=1")
        assert [systemd.recv(99) for _ in range(2)] == [b"WATCHDOG=1"] * 2
        until(lambda: engine.client.health()["overall"], "healthy")


def environment(engine, **more):
    return {"DCGMI": command("dcgmi_py"), "ENGINE": engine.address, "DCGMI_TOKEN": engine.token} | {
        name: str(value) for name, value in more.items()
    }


def test_mig_parteds_hooks_undo_only_their_own_detach(engine, tmp_path):
    def apply(*names):
        for name in names:
            (hook,) = yaml.safe_load((DEPLOY / "mig-parted/hooks.yaml").read_text())["hooks"][name]
            run([hook["command"], *hook["args"]], env=hook["envs"] | environment(engine, MARK=tmp_path / "mark"))
        return engine.machine.is_held()

    assert (apply("pre-apply-mode"), apply("apply-exit")) == (False, True)
    engine.client.detach_driver()
    assert not apply("pre-apply-mode", "apply-exit")
    engine.stop()
    assert not apply("pre-apply-mode", "apply-exit")


LIBRARY = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "%s"); return 0; }
"""


@needs("cc")
def test_the_library_is_looked_up_in_the_driver_roots_at_each_attach(prepare, tmp_path):
    def install(root, version):
        (folder := tmp_path / root / "opt").mkdir(parents=True)
        run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"libnvidia-ml.so.{version}"], input=LIBRARY % version
        )
        (tmp_path / root / "usr/lib64").mkdir(parents=True)
        (tmp_path / root / "usr/lib64/libnvidia-ml.so.1").symlink_to(f"/usr/../opt/libnvidia-ml.so.{version}")

    (module := tmp_path / "host/sys/module/nvidia").mkdir(parents=True)
    (module / "initstate").write_text("live\n")
    roots = ("--driver-root", tmp_path / "operator", "--driver-root", tmp_path / "host")
    engine = prepare("--host-root", tmp_path / "host", *roots, preset=None).start()
    until(lambda: "not found under --driver-root" in engine.client.driver()["reason"])
    install("host", "580.1")
    until(lambda: engine.client.driver()["version"], "580.1")
    engine.client.detach_driver()
    install("operator", "595.2")
    assert engine.client.attach_driver()["version"] == "595.2"


def test_the_image_has_the_runbook_that_the_package_links_to():
    target = (PROJECT / "hostengine/export/runbook.md").resolve().relative_to(PROJECT.resolve())
    assert f"COPY {target} /source/{target.parent}/\n" in (DEPLOY / "Dockerfile").read_text()

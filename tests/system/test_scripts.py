"""What scripts written for DCGM need: its names, and prologs that run as the job's user."""

import os
import shlex
import signal
import socket
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import httpx
import pytest

from dcgmi_py import Client
from dcgmi_py.commands import COMMANDS
from dcgmi_py.main import Parser
from tests.dcgm.client import DcgmClient
from tests.harness import STRANGER, command, free_address, refused, run, until


@pytest.fixture
def socket_path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "sock"  # A socket's path must be short.


@pytest.fixture
def local(prepare, socket_path, monkeypatch, tmp_path):
    """An engine, and a client on its socket that has no token."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "nothing"))
    engine = prepare("--socket", socket_path, wrapper=STRANGER).start()
    until(engine.reporting, [0, 1, 2])
    return engine, Client(f"unix://{socket_path}")


def test_a_user_makes_and_removes_their_own_groups_and_jobs(local, socket_path):
    def dcgmi(*words):
        return run(
            [command("dcgmi_py"), *words], env={"DCGMI_HOST": f"unix://{socket_path}", "HOME": "/nowhere"}
        ).stdout

    engine, _ = local
    assert socket_path.stat().st_mode & 0o666 == 0o666
    group = dcgmi("group", "-c", "job7").split()[-1]
    for words in (f"group -g {group} -a 0,1", f"stats -g {group} -e", f"stats -g {group} -s 7"):
        dcgmi(*words.split())
    engine.restart()
    assert engine.client.group(int(group))["owner"] == os.getuid()
    dcgmi("stats", "-x", 7)
    assert "Energy Consumed" in dcgmi("stats", "-j", 7)
    dcgmi("stats", "-r", 7)
    dcgmi("group", "-d", group)
    assert (len(engine.client.groups()), engine.client.jobs()) == (1, [])


def test_a_user_can_change_nothing_else(local, socket_path):
    engine, user = local
    own, theirs = user.create_group("own", [0])["id"], engine.client.create_group("theirs", [0])["id"]
    engine.client.start_job("theirs")
    allowed = set()
    paths = engine.http.get("/openapi.json").json()["paths"]
    transport = httpx.HTTPTransport(uds=str(socket_path))
    with httpx.Client(transport=transport, base_url="http://engine", timeout=30) as http:
        for path, operations in paths.items():
            for method in sorted(operations.keys() - {"get"}, reverse=True):
                filled = path.replace("{group}", str(own)).replace("{job}", "x").replace("{", "").replace("}", "")
                if http.request(method, filled).status_code != 401:
                    allowed.add(operations[method]["operationId"])
    assert allowed == {
        *("reserve", "end_reservation"),
        *("create_group", "delete_group", "add_to_group", "remove_from_group"),
        *("start_job", "stop_job", "delete_job", "watch_processes", "unwatch_processes"),
    }
    for change in (
        lambda: user.delete_group(theirs),
        lambda: user.add_to_group(theirs, [1]),
        lambda: user.remove_from_group(theirs, [0]),
        lambda: user.watch_processes(0),
        lambda: user.unwatch_processes(theirs),
        lambda: user.stop_job("theirs"),
        lambda: user.delete_job("theirs"),
        lambda: Client(f"unix://{socket_path}", token="wrong").create_group("x"),
    ):
        with refused(401, "unauthorized"):
            change()
    assert engine.http.post("/v1/groups", json={"name": "over the port"}).status_code == 401


def test_the_engines_user_needs_no_token_on_the_socket(prepare, socket_path):
    prepare("--socket", socket_path).start()
    client = Client(f"unix://{socket_path}", token="")
    assert "expires" not in client.create_group("kept")
    assert client.detach_driver()["state"] == "detached"
    with refused(401, "unauthorized"):
        Client(f"unix://{socket_path}", token="wrong").attach_driver()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to call as another user")
def test_the_kernel_tells_another_user_from_root(prepare):
    def post(path):
        with socket.socket(socket.AF_UNIX) as link:
            os.seteuid(1234)
            try:
                link.connect(f"{folder}/socket")
            finally:
                os.seteuid(0)
            link.sendall(b'POST %s HTTP/1.1\r\nContent-Length: 12\r\n\r\n{"name":"a"}' % path)
            return link.recv(12)

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        engine = prepare("--socket", f"{folder}/socket").start()
        assert (post(b"/v1/driver/detach"), post(b"/v1/groups")) == (b"HTTP/1.1 401", b"HTTP/1.1 201")
    assert engine.client.group(2)["owner"] == 1234


def test_a_user_has_a_quota_and_cannot_take_the_administrators_job_id(local):
    engine, user = local
    for _ in range(64):
        user.create_group("leaked")
    with refused(409, "limit", "may have 64 groups"):
        user.create_group("one more")
    engine.client.create_group("the administrator's")
    user.start_job("8")
    engine.client.start_job("8")
    with refused(401, "unauthorized"):
        user.stop_job("8")


def shims(root, flag, exits=0):
    return run([command("dcgmi_py"), "shims", flag, "--root", root], exits)


def test_shims_never_replace_or_remove_a_real_dcgm(tmp_path):
    for real in ("usr/bin/dcgmi", "usr/local/bin/nv-hostengine", "lib/systemd/system/nvidia-dcgm.service"):
        (path := tmp_path / real).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("real")
        assert str(path) in shims(tmp_path, "--install", exits=222).stderr
        shims(tmp_path, "--remove")
        assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]
        path.unlink()
    (unit := tmp_path / "lib/systemd/system/hostengine.service").write_text("")
    shims(tmp_path, "--install")
    shims(tmp_path, "--install")
    assert (tmp_path / "etc/systemd/system/nvidia-dcgm.service").readlink() == "/" / unit.relative_to(tmp_path)
    shims(tmp_path, "--remove")
    assert [each for each in tmp_path.rglob("*") if not each.is_dir()] == [unit]


def test_a_script_starts_asks_and_ends_the_engine_by_dcgms_names(tmp_path, socket_path):
    shims(tmp_path, "--install")
    port, pid_file = free_address().partition(":")[2], tmp_path / "pid"
    environment = {
        "PATH": str(tmp_path / "usr/local/bin"),
        "XDG_STATE_HOME": str(tmp_path),
        "HOSTENGINE_FLAGS": f"--simulate workstation --metrics-listen {free_address()}",
    }
    start = ["nv-hostengine", "-p", port, "-d", socket_path, "--pid", pid_file, "-f", tmp_path / "log"]
    assert "loopback only" in run([*start, "-b", "ALL"], exits=1, env=environment).stderr
    assert "Started host engine" in run(start, env=environment).stdout
    pid = int(pid_file.read_text())
    try:
        assert Path(f"/proc/{pid}/comm").read_text() == "nv-hostengine\n"
        with DcgmClient(socket_path), DcgmClient(f"127.0.0.1:{port}"):
            pass
        assert "already running" in run(start, exits=1, env=environment).stdout
        assert run(["dcgmi", "--version"], env=environment).stdout.split()[2].startswith("4.")
        run(["dcgmi", "group", "-c", "all", "--default", "--host", f"localhost:{port}"], env=environment)
        run(["nv-hostengine", "--term", "--pid", pid_file], env=environment)
    except BaseException:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        raise
    assert "may not be running" in run(["nv-hostengine", "-t", "--pid", pid_file], exits=1, env=environment).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    module = import_module(f"dcgmi_py.commands.{name}")
    module.configure(parser := Parser())
    program, subcommand, *words = shlex.split(module.EXAMPLE.partition(" >")[0])
    assert (program, subcommand) == ("dcgmi_py", name)
    parser.parse_args(words)
    assert module.EXAMPLE.replace(" ", "") in "".join(run([command("dcgmi_py"), name, "--help"]).stdout.split())

"""Lists of hosts, addresses, deadlines and comparisons of `dcgmi_py fleet`, with no engine."""

import io
import os
import shlex
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from dcgmi_py import Client, ClientError, usage_report
from dcgmi_py.exits import Failure
from dcgmi_py.fleet import diag, hosts, job, maintenance, status, usage
from dcgmi_py.fleet.asking import Fleet
from dcgmi_py.fleet.hosts import Host
from dcgmi_py.fleet.rows import exit_code, row_of
from dcgmi_py.main import parser_of
from dcgmi_py.remote import Remote
from tests.harness import command


def chosen(*flags):
    return hosts.chosen(parser_of("fleet").parse_args(["status", *map(str, flags)]))


def test_a_list_keeps_its_order_and_folds_back():
    names = hosts.expand("z,gpu[08-10,12] r[1-2]n1,z,[::1]:80")
    assert names == ["z", "gpu08", "gpu09", "gpu10", "gpu12", "r1n1", "r2n1", "[::1]:80"]
    assert sorted(hosts.expand(hosts.fold(names))) == sorted(names)


@pytest.mark.parametrize("text", ["-v", "a;b", "$(x)", "n[1-", "n[3-1]", "n[1-9999999999]", "@all", "n[1-2]!n1", "é"])
def test_what_is_no_host_is_refused(text):
    with pytest.raises(Failure):
        hosts.expand(text)


def test_a_file_may_have_comments_and_come_from_windows(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfn[1-3] # caf\xe9\r\n\r\nm\r\n")
    assert [host.name for host in chosen("--hostfile", tmp_path / "hosts", "-x", "n2")] == ["n1", "n3", "m"]
    (tmp_path / "hosts").write_text("n1\n-n2\n")
    with pytest.raises(Failure, match="line 2"):
        chosen("--hostfile", tmp_path / "hosts")


def test_a_mistyped_exclusion_is_refused():
    with pytest.raises(Failure, match="n02"):
        chosen("-w", "n[1-3]", "-x", "n02")


def test_only_loopback_is_in_the_clear_by_default():
    addresses = [host.address for host in chosen("-w", "n1,n2:5555,127.0.0.1:9,root@n3")]
    assert addresses == ["ssh://n1", "https://n2:5555", "127.0.0.1:9", "ssh://root@n3"]
    with pytest.raises(ClientError, match="in the clear"):
        Client(token="secret").at("n1:5555")  # It connects to nothing.


def test_no_name_becomes_an_option_and_no_argument_a_shell_word():
    for address in ("ssh://-v", "ssh://-v@n1", "ssh://n1/a b", "kubectl://space/-v"):
        with pytest.raises(ClientError):
            Remote(address)
    *_, dashes, host, line = Remote("ssh://me@n1:22").command("run", ["a b;$c"])
    assert (dashes, host, shlex.split(line)) == ("--", "me@n1", ["dcgmi_py", "run", "a b;$c"])


def test_a_silent_host_is_given_up_and_a_garbled_one_is_a_row():
    end = threading.Event()
    fleet = Fleet(Client(), [Host("a", "127.0.0.1:1")], timeout_s=0.01, parallel=None)
    assert not fleet.ask(lambda client: end.wait())[0]["reachable"]
    end.set()
    rows = fleet.ask(lambda client: {}["overall"], is_long=True)
    assert "cannot be read" in rows[0]["error"]
    assert exit_code(rows)


def node(name, **gpu):
    facts = status.facts_of({"gpu": {"model": "H100", "vbios_version": "1", "pcie_width": 16} | gpu})
    return row_of(Host(name, name), facts=facts)


def test_a_node_is_odd_only_among_those_of_its_model():
    rows = [node("a"), node("b"), node("c", vbios_version="2"), node("d", named={"slot": {"pcie_width": 8}})]
    rows += [node(name, model="B200", vbios_version="7") for name in "ef"]
    status.compare(rows)
    assert {row["host"]: row["odd"] for row in rows if row["odd"]} == {
        "c": {"gpu.vbios_version": {"value": "2", "usual": "1"}},
        "d": {"gpu.pcie_width": {"value": "16, 8 on slot", "usual": "16"}},
    }


def test_a_gpu_is_slow_only_against_its_model():
    def measured(model, gflops):
        results = [{"gpu": 0, "test": "diagnostic", "figures": {"gflops": gflops}}]
        report = {"devices": [{"id": 0, "name": model}], "results": results}
        return row_of(Host("n", "n"), overall="healthy", diagnostic=report, slow=[])

    rows = [measured("H100", 100), measured("H100", 95), measured("H100", 70), measured("L40S", 20)]
    diag.compare(rows, 10)
    assert [row["overall"] for row in rows] == ["healthy", "healthy", "warning", "healthy"]


def test_a_sum_keeps_what_was_not_measured():
    whole = {"key": "ci", "kind": "tenant", "gpu_seconds": 10, "busy_seconds": None, "energy_j": 5, "prorated": False}
    lack = {"energy_j": {"reason": "not_supported", "gpu_seconds": 10}}
    parts = [whole | {"missing": {}}, whole | {"energy_j": None, "missing": lack}]
    assert usage.joined([{"usage": [part]} for part in parts]) == [whole | {"gpu_seconds": 20, "missing": lack}]


def test_an_empty_selector_does_not_mean_every_node(monkeypatch):
    monkeypatch.setattr(hosts, "_kubectl", lambda *words: "k1 k2")
    with pytest.raises(Failure, match="--selector"):
        chosen("--selector", " ")


def test_a_nodes_words_do_not_drive_the_terminal(capsys):
    assert maintenance._run(Host("n", "n"), ["printf", r"\033[2Jdone"]) == 0
    lack = {"energy_j": {"reason": "\x1b[2J", "gpu_seconds": 1}}
    part = {"key": "\x1b[2J", "kind": "tenant", "gpu_seconds": 1, "busy_seconds": 1, "energy_j": 1, "prorated": False}
    for format in ("text", "csv"):
        usage_report.print_usage(usage.joined([{"usage": [part | {"missing": lack}]}]), "user", format)
    out, err = capsys.readouterr()
    assert (err, out.count("?[2J")) == ("n: ?[2Jdone\n", 4)


def test_a_closed_terminal_does_not_cut_a_maintenance_off(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    assert maintenance._run(Host("n", "n"), ["seq", "30000"]) == 0  # More than a pipe holds.


def test_ctrl_c_does_not_leave_a_maintenance_behind_ssh_unwatched(tmp_path, spawn):
    (tmp_path / "ssh").write_text("echo started >&2; read line; exit 7")
    words = [command("dcgmi_py"), "maintenance", "--host", "ssh://n1", "--", "true"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = spawn(words, env=os.environ | {"DCGMI_SSH": f"sh {tmp_path}/ssh"}, start_new_session=True, **pipes)
    assert process.stderr.readline() == "started\n"
    os.killpg(process.pid, signal.SIGTERM)
    assert "goes on" in process.stderr.readline()
    process.communicate("\n", timeout=60)
    assert process.returncode == 7


@pytest.mark.parametrize(("missing", "overall"), [({}, "healthy"), ({"health": "not_watched"}, None)])
def test_a_job_is_healthy_only_if_each_gpu_was_watched(missing, overall):
    client = SimpleNamespace(job=lambda name: {"summary": {"health": {}, "missing": missing}})
    assert job.ask("7", client).get("overall") == overall

import csv
import json
import signal
import socket
import subprocess
from datetime import datetime

import pytest

from dcgmi_py import Client, Refused, Unreachable
from tests.harness import POWER_LIMIT, command, free_address, run, until


def test_discovery_lists(engine):
    engine.sim("unbind", 1)
    active, everything = engine.cli("discovery", "-l").stdout, engine.cli("discovery", "-l", "-a").stdout
    assert active.startswith("2 GPUs found (Active).")
    assert "1 GPU hidden" in active
    assert everything.startswith("3 GPUs found (All).")
    assert all(text in everything for text in ("Status: DETACHED", "(last known)", "Minor Number: 2"))
    assert [gpu["id"] for gpu in json.loads(engine.cli("discovery", "-l", "--format", "json").stdout)] == [0, 2]


def test_discovery_shows_limits(engine):
    def rows(*flags):
        lines = engine.cli("discovery", "-i", *flags).stdout.splitlines()
        return [tuple(cell.strip() for cell in line.split("|")[1:3]) for line in lines]

    assert {("Serial Number", "Not Supported"), ("Max Power Limit (W)", "450")} <= set(
        rows("apcw", "--gpuid", "index:1")
    )
    assert {("Max Power Limit (W)", "****"), ("Shutdown Temperature (C)", "92")} <= set(rows())
    assert [value for label, value in (row for row in rows("p", "-v") if row) if label.startswith("Max")] == [
        "300",
        "450",
        "450",
    ]


def test_group(engine):
    assert (
        engine.cli("group", "-c", "job42", "-a", "0,2").stdout
        == 'Successfully created group "job42" with a group ID of 2\n'
    )
    engine.cli("group", "-g", 2, "-a", engine.client.gpu(1)["uuid"])
    engine.cli("group", "-g", 2, "-r", "gpu:0")
    shown = json.loads(engine.cli("group", "-g", 2, "-i", "-j").stdout)
    assert shown["header"] == ["GROUP INFO"]
    assert shown["body"]["2"]["children"]["Entities"] == {"value": "GPU 1, GPU 2"}
    engine.cli("group", "-c", "job42", "--default")
    listed = json.loads(engine.cli("group", "-l", "-j").stdout)
    assert (listed["header"], list(listed["body"]["Groups"]["children"])) == (
        ["GROUPS", "3 groups found."],
        ["0", "2", "3"],
    )
    assert engine.cli("group", "-l").stdout.count("GPU 0, GPU 1, GPU 2") == 2
    engine.cli("group", "-d", 2)
    assert [group["id"] for group in json.loads(engine.cli("group", "-l", "--format", "json").stdout)] == [0, 3]


def test_fieldgroup(engine):
    created = engine.cli("fieldgroup", "-c", "ecc", "-f", ",".join(map(str, range(310, 322)))).stdout
    assert created.endswith("with a field group ID of 4\n")
    ids = json.loads(engine.cli("fieldgroup", "-i", "-g", 4, "-j").stdout)["body"]["Field IDs"]
    assert (ids["value"][:8], ids["overflow"]) == ("310, 311", ["320, 321"])
    assert engine.cli("fieldgroup", "-l").stdout.startswith("1 field group found.")
    assert engine.cli("dmon", "-f", 4, "-i", 0, "-c", 1).stdout.splitlines()[2].split() == ["GPU", "0", *"0" * 12]
    engine.cli("fieldgroup", "-d", "-g", 4)
    assert engine.client.field_groups() == []


def test_exit_codes_are_dcgmis(engine):
    engine.client.create_field_group("taken", [150])
    engine.sim("unbind", 2)
    for words, code, cause in [
        ("group", 1, "PARSE ERROR"),
        ("group -l --nope", 1, "--nope"),
        ("nope", 255, "unknown subcommand"),
        ("group -g 0", 254, "-i, -a and -r"),
        ("group -g 9 -i", 251, "no group 9"),
        ("group -d 0", 251, "cannot be changed"),
        ("group -c a -a 0,2", 255, "detached"),
        ("fieldgroup -c taken -f 150", 230, "taken"),
        ("fieldgroup -c new -f 99999", 255, "99999"),
        ("fieldgroup -d -g 9", 242, "no field group 9"),
        ("dmon -e 150 -g 9", 251, "no group 9"),
        ("dmon -e 150 -i 2", 238, "detached"),
        ("dmon -e DCGM_FI_DEV_GPU_TMP", 255, "did you mean DCGM_FI_DEV_GPU_TEMP"),
        ("dmon -e 150 -d 0", 254, "-d"),
        ("dmon -f 9", 255, "no field group 9"),
        ("discovery -i aa", 255, "each once"),
        ("discovery -l --cpuid 0", 254, "--cpuid goes with -i"),
        ("set", 254, "one of"),
        ("set --attach-driver --detach-driver", 254, "one of"),
        ("set --detach-driver --token-file /no/such/file", 239, "/no/such/file"),
    ]:
        done = engine.cli(*words.split(), exits=code)
        assert (done.stdout, cause in done.stderr) == ("", True), done.stderr
    assert len(engine.client.groups()) == 1


def test_dmon_prints_as_dcgmi_does_and_needs_no_token_or_environment(engine):
    words = engine.cli_command("dmon", "-e", "DCGM_FI_DEV_POWER_MGMT_LIMIT,140", "-i", 1, "-d", 10, "-c", 30)
    lines = run(words, env={"http_proxy": "http://127.0.0.1:1"}).stdout.splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["#Entity", "PMLMT", "MMTMP"],
        ["ID", "W", "C"],
        ["GPU", "1", "450.000", "N/A"],
    ]
    assert [number for number, line in enumerate(lines) if line.startswith("#")] == [0, 17, 33]


def test_dmon_prints_times_csv_and_json(engine):
    flags = ["dmon", "-e", "130,140,160", "-i", 0, "-c", 1]
    assert datetime.fromisoformat(engine.cli(*flags, "-t").stdout.splitlines()[2].split()[0]).tzinfo
    header, row = csv.reader(engine.cli(*flags, "--csv").stdout.splitlines())
    assert header[:4] == ["time", "gpu", "uuid", "DCGM_FI_DEV_CLOCKS_SUPPORTED"]
    assert (row[3][:9], row[4:]) == ("8001,2100", ["", "300.0"])
    assert json.loads(engine.cli(*flags, "--format", "json").stdout)["rows"][0]["readings"][2]["value"] == 300
    assert ["DCGM_FI_DEV_GPU_TEMP_CELSIUS", "TMPTR", "150"] in map(
        str.split, engine.cli("dmon", "-l").stdout.splitlines()
    )


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_dmon_picks_up_a_new_gpu_and_leaves_no_watch_behind(engine, spawn, number, code):
    dmon = spawn(engine.cli_command("dmon", "-e", POWER_LIMIT, "-d", 50), stdout=subprocess.PIPE)
    assert any(line.startswith("GPU 2") for line in dmon.stdout)
    engine.client.detach_driver()
    engine.sim("add")
    engine.client.attach_driver()
    assert next(line for line in dmon.stdout if line.startswith("GPU 3")).split()[2] == "300.000"
    dmon.send_signal(number)
    assert dmon.wait(30) == code
    until(lambda: engine.client.samples(0, POWER_LIMIT), [])
    assert engine.client.watches() == []


def test_dmon_says_that_a_list_takes_no_sampling_flags(engine):
    plain, flagged = engine.cli("dmon", "-l"), engine.cli("dmon", "-l", "-i", 0)
    assert (flagged.stdout, "no effect" in flagged.stderr, "no effect" in plain.stderr) == (plain.stdout, True, False)


def test_dmon_with_nothing_to_show_says_so(engine):
    engine.client.detach_driver()
    assert "no GPU" in engine.cli("dmon", "-e", 150, "-c", 1, exits=242).stderr


def test_events(engine, spawn):
    follower = spawn(engine.cli_command("events", "-f", "--kind", "xid"), stdout=subprocess.PIPE)
    engine.sim("xid", 1, 79)
    assert "GPU 1 (00000000:1F:00.0) raised XID 79" in follower.stdout.readline()
    assert [event["kind"] for event in json.loads(engine.cli("events", "--gpuid", 1, "-j").stdout)][:2] == [
        "gpu_attached",
        "xid",
    ]
    engine.restart()
    engine.sim("xid", 0, 13)
    assert "raised XID 13" in follower.stdout.readline()


def test_events_of_a_kind_come_once_each_from_the_past_and_as_they_happen(engine, spawn):
    for code in (13, 31):
        engine.sim("xid", 0, code)
    until(lambda: [bool(event["data"]["line"]) for event in engine.events("xid")], [True] * 2)
    first, second = engine.events("xid")
    flags = ("events", "-j", "--since", first["seq"], "--kind")
    done = engine.cli(*flags, "xid,xdi")
    assert (json.loads(done.stdout), "no event of the kind xdi." in done.stderr) == ([second], True)
    follower = spawn(engine.cli_command(*flags, "xid", "-f"), stdout=subprocess.PIPE)
    assert json.loads(follower.stdout.readline())["seq"] == second["seq"]
    engine.sim("xid", 0, 43)
    assert json.loads(follower.stdout.readline())["data"]["xid"] == 43


def test_with_no_engine_it_says_how_to_start_one():
    done = run([command("dcgmi_py"), "discovery", "-l", "--host", free_address()], exits=235, env={})
    assert "no engine is running" in done.stderr
    assert "hostengine --simulate" in done.stderr


def test_an_engine_that_never_answers_is_not_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unreachable, match="in time"):
        Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.1).gpus()


def test_the_default_token_is_not_looked_for_off_loopback(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *arguments: pytest.fail("it tried to connect"))
    with pytest.raises(Refused, match="needs the token of"):
        Client("node7.invalid").detach_driver()


def test_a_lost_gpu_still_shows_its_serial_number(engine):
    serial = engine.client.samples(0, "DCGM_FI_DEV_SERIAL")[0]["value"]
    engine.sim("lose", 0)
    until(lambda: engine.states()[0], "lost")
    done = engine.cli("discovery", "-i", "at", "--gpuid", 0, exits=238)
    assert (serial in done.stdout, "| Lost" in done.stdout, "GPU 0 is lost" in done.stderr) == (True, True, True)


def test_a_closed_stderr_does_not_spoil_the_json(engine):
    done = run(["sh", "-c", '"$@" 2>&-', "-", *engine.cli_command("group", "-l", "--format", "json")])
    assert json.loads(done.stdout)[0]["id"] == 0

"""Each limit on a file or on a program's output: what just fits is taken, and one more is not."""

import asyncio
import io
import os
from contextlib import redirect_stderr
from itertools import pairwise
from pathlib import Path

import pytest

from dcgmi_py import bounded, captured, locations, memfd, pem, yaml_file, yaml_loader
from dcgmi_py.diagnostics import launch, models
from dcgmi_py.doctor import cdi_support, compose_files, host, variables
from dcgmi_py.doctor import slurm as doctors_slurm
from dcgmi_py.fleet import hosts
from dcgmi_py.slurm import files as hook_files
from hostengine.export import slurm
from hostengine.modules.devices import tools
from hostengine.modules.repair.settings import MOST_REPAIRS
from hostengine.options import config_file, parse, sections
from hostengine.schedulers.slurm import commands
from hostengine.sim import fleet, recording
from tests.parts.test_checks import folder, install, run_once  # noqa: F401
from tests.reports import gpu, report

REPORT = report(gpu())


def written(text):
    Path("file").write_text(text)
    return Path("file")


def numbered(pattern, count):
    return "".join(pattern.format(number) for number in range(count))


def yaml_values(count):
    """The outer list, a list of 99 values, that again for each alias, and single values."""
    aliases, singles = divmod(count - 101, 100)
    yaml_file.parse(f"[&a [{'x,' * 99}], {'*a,' * aliases} {'x,' * singles}]", "file")


def yaml_characters(count):
    aliases, rest = divmod(count - 1001, 1000)
    yaml_file.parse(f"[&a {'x' * 1000}, {'*a,' * aliases} {'x' * (rest + 1)}]", "file")


def read_config(text):
    with redirect_stderr(io.StringIO()) as said:
        try:
            parse(["--config", str(written(text))])
        except SystemExit:
            raise ValueError(said.getvalue()) from None


def job_file(text):
    Path("0").write_text(text)
    (file,) = slurm.read_folder(Path())
    if file.error:
        raise ValueError(file.error)


def job_files(count):
    for number in range(count):
        Path(str(number)).touch()
    slurm.read_folder(Path())


def compose_project(count):
    Path("part").write_text("services: {a: {}}")
    compose_files.Project([written(f"include: [{'part,' * (count - 1)}]")])


def compose_levels(count):
    chain = "".join(f"  s{number + 1}: {{extends: s{number}}}\n" for number in range(count))
    compose_files.Project([written(f"services:\n  s0: {{image: a}}\n{chain}")])


def dot_env(count):
    first = count // 3
    variables.load(written(f"A={'x' * first}\nB=$A\nC={'x' * (count - 2 * first)}"), {})


def report_with_tags(count):
    padding = "<a/>" * (count - REPORT.partition("<nvidia_smi_log")[2].count("<") + 1)
    recording.load(written(REPORT.replace("</nvidia_smi_log>", f"{padding}</nvidia_smi_log>")))


def zeros(count):
    return ["head", "-c", str(count), "/dev/zero"]


def launchers_output(count):
    with open("output", "w+b") as output:
        output.truncate(count)
        launch.Heartbeats(output).silent(1, 10, 0)


REFUSED = {
    "file": (bounded.FILE_BYTES, lambda count: bounded.read_bytes(written("x" * count)), "1 MiB"),
    "PEM": (pem.FILE_BYTES, lambda count: pem.read(written("x" * count), ValueError), "8 MiB"),
    "token": (locations.TOKEN_BYTES, lambda count: locations.read_token(written("x" * count)), "4 KiB"),
    "YAML's values": (yaml_loader.MAX_VALUES, yaml_values, "100,000 values"),
    "YAML's characters": (yaml_loader.MAX_CHARACTERS, yaml_characters, "8,000,000 characters"),
    "YAML's levels": (
        yaml_loader.MAX_DEPTH,
        lambda count: yaml_file.parse("[" * count + "]" * count, "file").to_python(),
        "100 levels",
    ),
    "entries": (
        sections.ENTRIES,
        lambda count: read_config("groups:\n" + numbered("- name: g{}\n  entities: [0]\n", count)),
        "128",
    ),
    "count": (sections.MOST_ENTITIES, lambda count: read_config(f"expect: {{gpu: {{count: {count}}}}}"), "100000"),
    "repairs": (MOST_REPAIRS, lambda count: read_config(f"repair: {{max_repairs: {count}}}"), "50"),
    "exporter's keys": (
        config_file.MAX_KEYS,
        lambda count: config_file.load(written("version: 1\n" + numbered("k{}: x\n", count - 1))),
        "1000 keys",
    ),
    "job file": (hook_files.LABEL_BYTES, lambda count: job_file("x" * count), "16 KiB"),
    "jobs": (slurm.JOBS_PER_FILE, lambda count: job_file(numbered("{}\n", count)), "64 jobs"),
    "job files": (slurm.FILES, job_files, "4096 files"),
    "models": (
        models.MAX_MODELS,
        lambda count: models.read_models(written("skus:\n" + numbered("- id: {:04}\n", count))),
        "1024 models",
    ),
    "model's keys": (
        models.MAX_KEYS,
        lambda count: models.read_models(written("skus:\n- id: 2330\n" + numbered("  k{}: x\n", count))),
        "1024 keys",
    ),
    "fleet's hosts": (hosts.MOST_HOSTS, lambda count: hosts.expand(f"n[1-{count}]"), "20000 hosts"),
    "mndiag's hosts": (launch.MAX_HOSTS, lambda count: launch.parse_hosts(numbered("n{};", count)), "1024 hosts"),
    "doctor's file": (host.FILE_BYTES, lambda count: variables.load(written("#" * count), {}), "4 MiB"),
    "variables": (host.FILE_BYTES, dot_env, "4 MiB"),
    "Compose's files": (compose_files.MAX_FILES, compose_project, "500 files"),
    "Compose's levels": (compose_files.MAX_DEPTH, compose_levels, "50 levels"),
    "report": (recording.MAX_BYTES, lambda count: recording.load(written(REPORT.ljust(count))), "16 MiB"),
    "report's tags": (recording.MAX_TAGS, report_with_tags, "800,000 tags"),
    "output": (captured.OUTPUT_BYTES, lambda count: captured.run(zeros(count), 60), "16 MiB"),
    "Slurm's output": (captured.OUTPUT_BYTES, lambda count: asyncio.run(commands.run(*zeros(count))), "16 MiB"),
    "launcher's output": (launch.UNREAD_BYTES, launchers_output, "64 MiB"),
}


@pytest.mark.parametrize(("limit", "read", "named"), REFUSED.values(), ids=REFUSED)
def test_one_more_is_refused_with_the_limit(tmp_path, monkeypatch, limit, read, named):
    monkeypatch.chdir(tmp_path)
    read(limit)
    with pytest.raises(Exception, match=named):
        read(limit + 1)


def test_a_pipe_is_read_until_its_writer_closes_it_and_one_that_stays_open_is_refused(monkeypatch):
    monkeypatch.setattr(bounded, "PIPE_S", 0.01)
    reader, writer = os.pipe()
    os.write(writer, b"start")
    with pytest.raises(ValueError, match=r"did not end within 0\.01 s"):
        bounded.read_bytes(f"/dev/fd/{reader}", waits_for_pipe=True)
    os.write(writer, b"whole")
    os.close(writer)
    assert bounded.read_bytes(f"/dev/fd/{reader}", waits_for_pipe=True) == b"whole"
    os.close(reader)


@pytest.mark.parametrize("script", ["exec sleep 60", "exec sleep 60 >&- 2>&-"])
def test_a_program_that_does_not_end_is_given_up(script):
    with pytest.raises(TimeoutError, match=r"sh did not answer within 0\.1 s"):
        captured.run(["sh", "-c", script], 0.1)


def test_a_hook_starts_a_job_file_anew_that_the_engine_would_not_read(tmp_path):
    for size, kept in ((hook_files.LABEL_BYTES, 1), (hook_files.LABEL_BYTES + 1, 0)):
        (tmp_path / "GPU-0").write_text("x" * size)
        hook_files.add_label(str(tmp_path), "7", ["GPU-0"])
        assert (tmp_path / "GPU-0").read_text().split() == ["x" * size] * kept + ["7"]


def test_a_runtime_that_is_too_large_to_search_has_no_known_newest_version(tmp_path, monkeypatch):
    program = tmp_path / "usr/bin/dockerd"
    program.parent.mkdir(parents=True)
    program.write_bytes(cdi_support.LIBRARY + b"specs-go.requiresV070")
    program.chmod(0o755)
    for spare, newest in ((0, (0, 7, 0)), (-1, None)):
        monkeypatch.setattr(cdi_support, "PROGRAM_BYTES", program.stat().st_size + spare)
        assert cdi_support.of_program(host.HostFiles(tmp_path), "dockerd").at_most == newest


@pytest.mark.parametrize(("deeper", "is_found"), [(0, True), (1, False)])
def test_slurms_includes_are_followed_to_a_depth_and_each_only_once(tmp_path, deeper, is_found):
    settings = tmp_path / "etc/slurm"
    settings.mkdir(parents=True)
    names = ["slurm.conf", *map(str, range(doctors_slurm.INCLUDE_DEPTH + deeper))]
    for name, included in pairwise(names):
        (settings / name).write_text(f"include {included}\n" * 1000)
    (settings / names[-1]).write_text("Prolog=/prolog")
    (tmp_path / "prolog").write_text(". /etc/default/hostengine-slurm")
    assert bool(list(doctors_slurm.check(host.HostFiles(tmp_path)))) == is_found


def test_a_hosts_tool_cannot_write_beyond_its_room():
    with open(memfd.create_fixed("output", tools.OUTPUT_BYTES), "wb", buffering=0) as output:
        assert output.write(bytes(tools.OUTPUT_BYTES)) == tools.OUTPUT_BYTES
        with pytest.raises(PermissionError):
            output.write(b"x")


def test_a_check_may_print_a_gigabyte(folder):  # noqa: F811
    install(folder, "echo fine; head -c 1G /dev/zero")
    assert run_once(folder)[:2] == (0, "fine")


def test_a_simulated_fleet_of_too_many_nodes_starts_none(tmp_path):
    with pytest.raises(Exception, match="--nodes is from 1 to 64"):
        fleet.run(tmp_path, fleet.MOST_NODES + 1, 5601, "h100", 60)
    assert list(tmp_path.iterdir()) == []

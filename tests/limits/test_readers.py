"""Each place that reads what a user supplies, with each input that could exhaust it."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import trustme

from dcgmi_py import fabric
from dcgmi_py.bundle import smi
from hostengine.export import gres
from hostengine.modules.recorder.files import Files
from hostengine.schedulers.slurm import commands
from tests.harness import Engine, free_address, until
from tests.limits import hostile
from tests.limits.capped import run_capped

# Each input, with what its refusal says.
FILE = {"gigabyte": "over the limit of", "endless_pipe": "not an ordinary file", "silent_pipe": "not an ordinary file"}
PIPE = {"gigabyte": "over the limit of", "endless_pipe": "over the limit of", "silent_pipe": "did not end within"}
YAML = {
    "nested_aliases": "over the limit of 100,000 values",
    "nested_merges": "over the limit of 100,000 values",
    "aliased_text": "over the limit of 8,000,000 characters",
    "deep_yaml": "over the limit of 100 levels",
}
XML = {"xml_entities": "declares XML entities", "deep_xml": "over the limit of 800,000 tags"}
PROGRAM = {"endless_program": "output is over the limit of"}

CHECK = "hostengine --check"
DOCTOR = "dcgmi_py doctor --host {engine} --host-root ."
OVER_TLS = "dcgmi_py discovery -l --host https://{engine}"
PEM = "-----BEGIN CERTIFICATE-----\n"


class Reader(NamedTuple):
    work: str | Callable
    refusals: dict[str, str]
    path: str = "input"
    other_files: tuple[tuple[str, str], ...] = ()


def named_by_web_config(settings):
    files = (("web.yaml", f"tls_server_config: {{{settings}}}"), ("pem", PEM))
    return Reader(f"{CHECK} --web-config-file web.yaml", FILE, other_files=files)


def named_by_compose(text, refusals, path="input"):
    return Reader(f"{DOCTOR} --compose compose.yaml", refusals, path, (("compose.yaml", text),))


def ask_slurm():
    asyncio.run(commands.read_nodes())


def ask_imex():
    fabric.run_program(Path("nvidia-imex-ctl").absolute(), timeout_s=60)


def read_gres():
    gres.listed_minors(Path(), "node")


def read_recording():
    Files(Path()).read("1.json.gz")


READERS = {
    "config": Reader(f"{CHECK} --config input", FILE | YAML),
    "exporter's config": Reader(f"{CHECK} --config-file input", FILE | YAML),
    "counters": Reader(f"{CHECK} -f input", FILE),
    "web config": Reader(f"{CHECK} --web-config-file input", FILE | YAML),
    "metrics certificate": named_by_web_config("cert_file: input, key_file: pem"),
    "metrics key": named_by_web_config("cert_file: pem, key_file: input"),
    "metrics CA": named_by_web_config(
        "cert_file: pem, key_file: pem, client_ca_file: input, client_auth_type: RequireAndVerifyClientCert"
    ),
    "API certificate": Reader(f"{CHECK} --tls-cert input --tls-key {{pem}}", PIPE),
    "API key": Reader(f"{CHECK} --tls-cert {{pem}} --tls-key input", PIPE),
    "API admins' CA": Reader(f"{CHECK} --tls-cert {{pem}} --tls-key {{pem}} --tls-admin-ca input", PIPE),
    "engine's token": Reader(
        "hostengine --simulate vgpu --state-dir state --listen {free} --metrics-listen {free_too}", PIPE, "state/token"
    ),
    "replay": Reader(f"{CHECK} --simulate ./input", PIPE | XML),
    "token": Reader("dcgmi_py discovery -l --host {engine} --token-file input", PIPE),
    "client's CA": Reader(f"{OVER_TLS} --ca-file input", PIPE),
    "client's certificate": Reader(f"{OVER_TLS} --cert-file input", PIPE),
    "client's key": Reader(f"{OVER_TLS} --cert-file {{pem}} --key-file input", PIPE),
    "diagnostic's models": Reader("dcgmi_py diag --host {engine} -r 1 -c input", PIPE | YAML),
    "URLs": Reader("dcgmi_py policy --host {engine} --set 0,0 -x --notify input", PIPE),
    "URLs on stdin": Reader("dcgmi_py policy --host {engine} --set 0,0 -x --notify -", PIPE, "stdin"),
    "hosts": Reader("dcgmi_py fleet status --hostfile input", PIPE),
    "sinfo": Reader("dcgmi_py fleet status --partition p", PROGRAM, "bin/sinfo"),
    "kubectl": Reader("dcgmi_py fleet status --selector a=b", PROGRAM, "bin/kubectl"),
    "mpirun": Reader("dcgmi_py mndiag --hostList {engine}", PROGRAM, "bin/mpirun"),
    "Compose": Reader(f"{DOCTOR} --compose input", PIPE | YAML),
    "Compose's include": named_by_compose("include: [input]", PIPE | YAML),
    "Compose's variables": named_by_compose(
        "services: {a: {}}", {"gigabyte": "over the limit of", "nested_variables": "over the limit of"}, ".env"
    ),
    "CDI": Reader(DOCTOR, PIPE | YAML, "etc/cdi/nvidia.yaml"),
    "Docker's settings": Reader(
        DOCTOR, PIPE | {"deep_json": "nested too deeply"}, "etc/docker/daemon.json", (("usr/bin/dockerd", ""),)
    ),
    "slurm.conf": Reader(DOCTOR, FILE, "etc/slurm/slurm.conf"),
    "slurm.conf's include": Reader(DOCTOR, FILE, "input", (("etc/slurm/slurm.conf", "include /input\n"),)),
    "gres.conf": Reader(read_gres, FILE, "etc/slurm/gres.conf"),
    "engine's sinfo": Reader(ask_slurm, PROGRAM, "bin/sinfo"),
    "nvidia-imex-ctl": Reader(ask_imex, PROGRAM, "nvidia-imex-ctl"),
    "nvidia-smi": Reader(smi.query, PROGRAM, "bin/nvidia-smi"),
    "recording": Reader(read_recording, FILE | {"gigabyte": "Not a gzipped file"}, "1.json.gz"),
}
# What a running engine reads again: the good text, and each input with what the log then says.
REREAD = {
    "node.yaml": ("groups: [{name: team, entities: [0]}]", FILE | YAML),
    "counters.csv": ("DCGM_FI_DEV_FB_USED, gauge", FILE),
    "web.yaml": ("http_server_config: {headers: {X-Frame-Options: deny}}", FILE | YAML),
    "jobs/0": ("4711", FILE),
}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    path = tmp_path_factory.mktemp("pem") / "pem"
    trustme.CA().issue_cert("node").private_key_and_cert_chain_pem.write_to_path(path)
    return path


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """An engine with one of each file that it reads again while it runs."""
    folder = tmp_path_factory.mktemp("running")
    for name, (text, _) in REREAD.items():
        put(folder / name, text)
    flags = ["--config", "node.yaml", "-f", "counters.csv", "--web-config-file", "web.yaml"]
    engine = Engine(folder, *flags, "--hpc-job-mapping-dir", "jobs", preset="vgpu").start(cwd=folder)
    yield engine
    assert engine.stop() == 0
    assert "Traceback" not in engine.log


def put(path, text):
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o700)


@pytest.mark.parametrize(("name", "bad"), [(name, bad) for name in READERS for bad in READERS[name].refusals])
def test_a_command_refuses_it_under_a_cap_on_memory(running, pem, tmp_path, name, bad):
    reader = READERS[name]
    for other, text in reader.other_files:
        put(tmp_path / other, text)
    path = tmp_path / reader.path
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    work = reader.work
    if isinstance(work, str):
        work = work.format(engine=running.address, pem=pem, free=free_address(), free_too=free_address())
    options = {"pipe_s": 0.01} if bad == "silent_pipe" else {}
    if reader.path == "stdin":
        options["stdin"] = path
    with getattr(hostile, bad)(path):
        path.chmod(0o700)
        code, printed = run_capped(work, tmp_path, **options)
    assert code > 0 or reader.work == DOCTOR, printed
    assert "Traceback" not in printed
    assert reader.refusals[bad] in " ".join(printed.split())
    assert path.name in printed or reader.refusals is PROGRAM


@pytest.mark.parametrize(("name", "bad"), [(name, bad) for name in REREAD for bad in REREAD[name][1]])
def test_a_running_engine_names_the_cause_and_loses_nothing(running, name, bad):
    def kept():
        scrape = running.http.get(f"{running.metrics_url}/metrics")
        groups = [group["name"] for group in running.client.groups()]
        return "team" in groups, "FB_USED{" in scrape.text, scrape.headers.get("x-frame-options")

    def reload_until(*words):
        logged = len(running.log)
        spare.replace(path)
        running.process.send_signal(signal.SIGHUP)
        until(lambda: any(all(word in line for word in words) for line in running.log[logged:].splitlines()))

    good, refusals = REREAD[name]
    path = running.state_dir.parent / name
    spare = path.with_name("spare")
    until(kept, (True, True, "deny"))
    with getattr(hostile, bad)(spare):
        reload_until(name, refusals[bad])
        assert kept() == (True, True, "deny")
    put(spare, good)
    spare.replace(path)
    running.process.send_signal(signal.SIGHUP)
    until(lambda: [sample for sample in running.series("hostengine_source_failing") if sample.value], [])

"""Each kind of file that users write reads the same however their editor saves it."""

import subprocess

import pytest
import trustme

from dcgmi_py import locations, transport
from dcgmi_py.commands import policy
from dcgmi_py.diagnostics.models import read_models
from dcgmi_py.doctor import documents, slurm, variables
from dcgmi_py.doctor.host import HostFiles
from dcgmi_py.errors import ClientError
from dcgmi_py.fleet import hosts
from hostengine.daemon.ports import load_tls
from hostengine.export import counters, gres, web
from hostengine.export.slurm import read_folder
from hostengine.options import config_file, parse
from hostengine.sim import recording
from tests.harness import PROJECT
from tests.reports import gpu, report

SAVED = {
    "mark": lambda text: f"\N{BYTE ORDER MARK}{text}",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n{text}\n\n",
    "no last newline": str.rstrip,
    "Notepad": lambda text: f"\N{BYTE ORDER MARK}{text}\n".replace("\n", "\r\n"),
}
CERTIFICATE = trustme.CA().issue_cert("node").private_key_and_cert_chain_pem.bytes().decode()
AUTHORITY = trustme.CA().cert_pem.bytes().decode()


def declared(path):
    return [(key, flag.value) for key, flag in parse(["--config", str(path)]).config.flags.items()]


def slurms_findings(path):
    (path.parent / "hook").write_text(". /etc/default/hostengine-slurm")
    return list(slurm.check(HostFiles(path.parents[2])))


def hooks_settings(path):
    """What each hook gives the command, and what it complains of."""
    seen = []
    for name in ("prolog", "epilog", "healthcheck"):
        script = (PROJECT / "deploy/slurm" / name).read_text().replace("/etc/default/hostengine-slurm", str(path))
        done = subprocess.run(["bash", "-c", script], capture_output=True)
        seen.append((done.returncode, done.stdout, done.stderr))
    return seen


KINDS = {
    "config.yaml": ("flags:\n  collect_interval: 500\n", declared),
    "exporter.yaml": ("version: 1\ncollection:\n  interval: 5s\n", config_file.load),
    "web.yaml": ("http_server_config:\n  headers:\n    X-Frame-Options: deny\n", lambda path: web.load(path).headers),
    "counters.csv": ("DCGM_FI_DEV_GPU_TEMP, gauge, Heat\n", lambda path: counters.load(path).metrics),
    "models.yaml": ("skus:\n  - id: 2330\n    pcie:\n      is_allowed: true\n", read_models),
    "compose.yaml": ("services:\n  app:\n    gpus: all\n", lambda path: documents.read(path).to_python()),
    "daemon.json": ('{\n  "default-runtime": "nvidia"\n}\n', lambda path: documents.read_json(path).to_python()),
    ".env": ("A=1\nB=${A}2\n", lambda path: variables.load(path, {})),
    "hosts": ("gpu[1-2]\nnode7\n", lambda path: hosts._read_file(str(path))),
    "urls": ("ntfy://a/b\nntfy://a/c\n", lambda path: policy._read_urls(str(path))),
    "token": ("abcdefghijklmnopqrstuvwx\n", locations.read_token),
    "0": ("4711\n4712\n", lambda path: read_folder(path.parent)[0].jobs),
    "etc/slurm/gres.conf": ("Name=gpu \\\n File=/dev/nvidia1\n", lambda path: gres.listed_minors(path.parents[2], "a")),
    "etc/slurm/slurm.conf": ("Prolog=/etc/slurm/hook\nPrologFlags=\\\nAlloc\n", slurms_findings),
    "hostengine-slurm": ("DCGMI=echo\nENGINE=node7\n", hooks_settings),
    "certificate.pem": (CERTIFICATE, lambda path: load_tls(path, path).protocol),
    "ca.pem": (AUTHORITY, lambda path: transport._load_tls(path, None, None, object()).get_ca_certs()),
    "report.xml": (report(gpu()), lambda path: [each.uuid for each in recording.load(path).gpus.values()]),
}


@pytest.mark.parametrize("name", KINDS)
def test_it_reads_the_same(tmp_path, name):
    text, read = KINDS[name]
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    expected = read(path)
    assert expected
    for way, save in SAVED.items():
        path.write_bytes(save(text).encode())
        assert read(path) == expected, way


def test_a_ca_file_may_be_in_openssls_trusted_form_and_may_not_be_empty(tmp_path):
    path = tmp_path / "ca.pem"
    path.write_text(AUTHORITY.replace("CERTIFICATE", "TRUSTED CERTIFICATE"))
    assert len(transport._load_tls(path, None, None, object()).get_ca_certs()) == 1
    path.write_text("")
    with pytest.raises(ClientError, match="it is not a PEM certificate"):
        transport._load_tls(path, None, None, object())

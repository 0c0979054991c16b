"""What the doctor says of slurm.conf."""

import shutil

import pytest

from dcgmi_py.doctor import slurm
from dcgmi_py.doctor.host import HostFiles
from tests.harness import PROJECT

GOOD = """\
Prolog=/etc/slurm/hooks/pro*
epilog = "/etc/slurm/hooks/epilog"  # PrologFlags=NoHold
HealthCheckProgram=/etc/slurm/hooks/healthcheck HealthCheckInterval=60
PrologFlags=Serial,\\
Contain
Include more.conf
"""


@pytest.mark.parametrize(
    ("more", "remedies"),
    [
        ("", []),
        ("Include more.conf", []),
        ("HealthCheckNodeState=CYCLE", []),
        ("PrologFlags=Serial", ["Set PrologFlags=Alloc"]),
        ("JobRequeue=0", ["Set JobRequeue=1"]),
        ("JobRequeue=0\r\nPrologFlags=ForceRequeueOnFail\r\n", []),
        ("HealthCheckInterval=0", ["Set HealthCheckInterval=60"]),
        ("HealthCheckNodeState=NONDRAINED_IDLE,CYCLE", ["Set HealthCheckNodeState=ANY"]),
    ],
)
def test_each_setting_that_the_hooks_need(tmp_path, more, remedies):
    findings = check(tmp_path, GOOD, more)
    assert [each.remedy.partition(" in /")[0] for each in findings if each.remedy] == remedies
    assert [each.status for each in findings] == ["warning" if remedies else "ok"]


def test_a_prolog_needs_the_other_hooks(tmp_path):
    epilog, healthcheck = check(tmp_path, "Prolog=/etc/slurm/hooks/prolog\nPrologFlags=Alloc")
    assert "as Epilog" in epilog.remedy
    assert "as HealthCheckProgram" in healthcheck.remedy


def test_a_site_with_hooks_of_its_own_hears_nothing(tmp_path):
    assert check(tmp_path, "Prolog=/etc/slurm/more.conf") == []


def check(root, text, more=""):
    shutil.copytree(PROJECT / "deploy/slurm", root / "etc/slurm/hooks")
    (root / "etc/slurm/slurm.conf").write_text(text)
    (root / "etc/slurm/more.conf").write_text(more)
    return list(slurm.check(HostFiles(str(root))))

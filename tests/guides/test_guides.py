"""Each page of docs/guides, from its first command to its last."""

import os
import subprocess
import sys

import pytest

from tests.guides.host import NAMESPACES
from tests.harness import PROJECT, can_unshare, needs
from tests.schedulers import kubernetes_cluster, slurm_cluster

pytestmark = [
    pytest.mark.skipif(os.path.exists("/opt/hostengine"), reason="the guides begin with no engine installed"),
    pytest.mark.skipif(os.geteuid() or not can_unshare(*NAMESPACES), reason="needs root, and private namespaces"),
]


@pytest.mark.parametrize(
    "guide",
    [
        "lab",
        pytest.param("from-dcgm", marks=[needs("prometheus"), needs("curl")]),
        pytest.param("slurm", marks=slurm_cluster.MARKS),
        pytest.param("kubernetes", marks=[*kubernetes_cluster.MARKS, pytest.mark.slow]),
    ],
)
def test_the_guide_works_as_it_is_written(guide, tmp_path):
    words = ["unshare", *NAMESPACES, sys.executable, "-um", "tests.guides.sites", guide, tmp_path]
    subprocess.run([*slurm_cluster.ENDS_WITH_TESTS, *words], cwd=PROJECT, timeout=600, check=True)

"""A real srun starts the ranks, for three engines with simulated GPUs."""

import json
import os
from pathlib import Path

import pytest

from tests.harness import command, needs, run
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

HAS_PMIX = any(Path("/usr/lib").glob("*/pmix2/lib/libpmix.so"))  # Slurm loads it by the name that libpmix-dev gives it.
pytestmark = [*MARKS, needs("mpirun"), pytest.mark.skipif(not HAS_PMIX, reason="needs libpmix-dev")]


def test_srun_starts_a_rank_on_each_node_in_the_order_of_the_list(slurm_cluster, cluster, tmp_path):  # noqa: F811
    names = ["n3", "n1", "n2"]
    for name in names:
        (tmp_path / name).mkdir()
    slurm_cluster(nodes=3, TmpFS=tmp_path / "%n")  # PMIx makes a folder of the same name on each node.
    hosts = [engine.address.replace("127.0.0.1", name) for engine, name in zip(cluster, names, strict=True)]
    cluster[1].machine.set_value(0, "bad_link", 1)
    record = tmp_path / "record"
    record.write_text(f'#!/bin/sh\necho "$SLURM_PROCID $SLURMD_NODENAME" >> {tmp_path}/ranks\n')
    record.chmod(0o755)
    words = [command("dcgmi_py"), "mndiag", "--hostList", ";".join(hosts), "-p", "time_to_run=0", "--format", "json"]
    words += ["--node-token-file", tmp_path / "token-{port}", f"--launcher-flags=--mpi=pmix --task-prolog={record}"]
    loopback = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_pml": "ob1"}
    done = run(["salloc", "--quiet", "--nodes=3", *words], exits=205, env=os.environ | loopback)
    assert [node["report"]["state"] for node in json.loads(done.stdout)] == ["passed", "failed", "passed"]
    assert sorted((tmp_path / "ranks").read_text().splitlines()) == ["0 n3", "1 n1", "2 n2"]

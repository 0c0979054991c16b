"""The bundle's parts. A script stands in for nvidia-smi."""

import errno
import json
import os
import socket
from unittest.mock import Mock
from xml.etree.ElementTree import tostring

import pytest

from dcgmi_py import Refused, Unreachable
from dcgmi_py.bundle import archive, criteria, redaction, smi
from dcgmi_py.bundle.collect import Evidence, collect

ABSENT = "not_supported"


def readings(*values):
    fields = (criteria.REMAP_FAILED, criteria.SRAM_EXCEEDED, *criteria.RETIRED)
    return {
        field: {"value": None, "reason": value} if isinstance(value, str) else {"value": value, "reason": None}
        for field, value in zip(fields, values, strict=True)
    }


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ((0, 0, ABSENT, ABSENT), "not met"),
        ((1, "failed", ABSENT, ABSENT), "met"),
        ((0, 1, ABSENT, ABSENT), "met"),
        ((0, ABSENT, ABSENT, ABSENT), "unknown"),
        ((ABSENT, 0, ABSENT, ABSENT), "unknown"),  # As with MIG on.
        ((ABSENT, ABSENT, 10, 4), "not met"),
        ((ABSENT, ABSENT, 10, 5), "unknown"),
        ((ABSENT, ABSENT, 50, 9), "unknown"),
        ((ABSENT, ABSENT, 50, 10), "met"),
        ((ABSENT, ABSENT, 0, "timed_out"), "unknown"),
        ((ABSENT,) * 4, "unknown"),
    ],
)
def test_the_criteria_for_a_return(values, verdict):
    assert criteria.overall(criteria.judge(readings(*values))) == verdict


def test_a_drill_meets_no_criterion_and_an_open_incident_speaks_for_a_lost_card():
    drilled = readings(1, 0, ABSENT, ABSENT)
    drilled[criteria.REMAP_FAILED]["injected"] = True
    assert criteria.overall(criteria.judge(drilled)) == "unknown"
    assert criteria.overall(criteria.judge({}, ["row_remap_failed"])) == "met"


def test_the_lifetime_record_speaks_for_a_card_that_is_gone():
    faults = {"GPU-1": {"row_remap_failed": 1}, "GPU-2": {"xid_79": 1}}
    records = [{"uuid": uuid, "name": None, "counts": {"fault": counts}} for uuid, counts in faults.items()]
    assert [card["verdict"] for card in criteria.judge_cards({"cards.json": records})] == ["met", "unknown"]


def test_drills_push_no_real_recording_out_of_a_bundle():
    kinds = [("failure", False), ("warning", False), ("failure", True), ("failure", True)]
    client = Mock(**{f"{name}.return_value": [] for name in ("diagnostics", "fields", "gpus")})
    client.recordings.return_value = [
        {"id": number, "time": number, "severity": severity, "injected": is_drill}
        for number, (severity, is_drill) in enumerate(kinds)
    ]
    assert {"recordings/0.json", "recordings/1.json"} <= collect(client, 2).files.keys()


@pytest.mark.parametrize(
    ("sentence", "masked"),
    [
        (
            "Xid (PCI:3b): 79, pid=7, name=my train, fell",
            "Xid (PCI:3b): 79, pid=7, name=program-1, fell",
        ),
        ("XID 79 in job 79 on gpu7", "XID 79 in job job-1 on host-1"),
        ("waits for lab/llm-0, job 5", "waits for pod-1, job job-2"),
        ("held by vllm (process 9, someone)", "held by program-1 (process 9, user-1)"),
        ("CPU: 3 PID: 9 Comm: vllm Tainted: P", "CPU: 3 PID: 9 Comm: program-1 Tainted: P"),
        ("API mismatch: the client 'vllm' (pid 9)", "API mismatch: the client 'program-1' (pid 9)"),
        ("the engine at 10.1.2.3:5555 did not answer", "the engine at host-2 did not answer"),
        ("0x1f: Sending SIGBUS to my train:9 due to", "0x1f: Sending SIGBUS to program-1:9 due to"),
        ("0x1f: forcibly killing vllm:9 because", "0x1f: forcibly killing program-1:9 because"),
        ("the host hooks.example is not known", "the host host-2 is not known"),
        ("Slurm is still waiting for n12 to reboot", "Slurm is still waiting for host-2 to reboot"),
        ("Slurm has a node named 'n12': check", "Slurm has a node named 'host-2': check"),
        ("less than is configured for n12: restart", "less than is configured for host-2: restart"),
        ("n12 is not rebooted, because", "host-2 is not rebooted, because"),
        ("the request to reboot n12", "the request to reboot host-2"),
        ("it copies 20 GB/s", "it copies 20 GB/s"),
    ],
)
def test_names_are_masked_in_sentences(sentence, masked):
    document = {"hostname": "gpu7.example", "job": "79", "uid": 1000, "message": sentence}
    assert redaction.with_masked_names(document) == {
        "hostname": "host-1",
        "job": "job-1",
        "uid": None,
        "message": masked,
    }


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (path := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def test_nvidia_smi_shows_no_arguments_and_its_programs_are_masked(nvidia_smi):
    nvidia_smi("echo '<log><gpu><process_name>/home/x/serve --key=/a/b</process_name></gpu></log>'")
    assert tostring(report := smi.query()) == b"<log><gpu><process_name>serve</process_name></gpu></log>"
    assert b">program-1<" in tostring(redaction.with_masked_names({"smi": report})["smi"])


def test_nvidia_smi_that_fails_or_hangs_gives_a_reason(nvidia_smi):
    nvidia_smi("echo 'No devices were found'; exit 6")
    with pytest.raises(smi.NoReport, match=r"ended with 6.*No devices"):
        smi.query()
    nvidia_smi("exec sleep 600")
    with pytest.raises(smi.NoReport, match="did not answer"):
        smi.query(0.1)


@pytest.mark.parametrize(
    ("change", "state", "address", "why"),
    [
        ({"simulated": True}, "attached", None, "simulated"),
        ({"hostname": "elsewhere"}, "attached", "127.0.0.1:5555", "another host"),
        ({}, "attached", "https://elsewhere", "another host"),
        ({}, "attached", "ssh://root@elsewhere", "another host"),
        ({}, "detached", None, "not attached"),
    ],
)
def test_nvidia_smi_runs_only_for_this_machines_attached_driver(change, state, address, why):
    node = {"simulated": False, "hostname": socket.gethostname()}
    smi.require_allowed(node, {"state": "hung"}, "localhost")
    with pytest.raises(smi.NoReport, match=why):
        smi.require_allowed(node | change, {"state": state}, address)


def test_an_engine_that_falls_silent_is_not_waited_for_again():
    def fail():
        raise errors.pop(0)

    errors = [Refused(404, "unknown", "no such route"), *[Unreachable("no answer")] * 3]
    evidence = Evidence({})
    for path in "abcde":
        evidence.add(path, fail)
    assert json.dumps(evidence.missing).count("no answer") == 3
    assert "stopped answering" in evidence.missing["e"]


def test_a_full_disk_leaves_the_old_archive_and_no_draft(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    (path := tmp_path / "node.tar.gz").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        archive.write(str(path), b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]

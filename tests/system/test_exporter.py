import json
import os
import re
import signal
import ssl
import subprocess
from pathlib import Path

import bcrypt
import httpx
import pytest
import trustme

from hostengine.export.counters import COMPUTED, DEFAULT_FILE
from tests.harness import needs, run, until
from tests.kubelet import pod

GOLDEN = Path(__file__).with_name("golden.prom")
TEMP, USED = "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_FB_USED"
INHERITED_STYLE = r"camelCase|should have \"_total\" suffix|abbreviated units|should not have \"_count\"|include type"


def labelled(engine, name, *keys):
    return sorted(tuple(sample.labels.get(key, "") for key in keys) for sample in engine.series(name))


def failing(engine):
    return [sample.labels["source"] for sample in engine.series("hostengine_source_failing") if sample.value]


@pytest.fixture
def pair(prepare):
    """Prepares two H100s, the second of them divided."""

    def make(*flags):
        engine = prepare(*flags, preset="h100")
        for slot in range(2, 8):
            engine.machine.remove(slot, 5)
        engine.machine.set_layout(1, [("3g.40gb", 1), ("1g.10gb", 1)])
        return engine

    return make


def steady(engine):
    """The scrape with fixed UUIDs, and with 1 for each value that moves."""
    text = engine.scrape()
    text = re.sub(r'(?m)^hostengine_part_\w+\{part="(?!collector/nvml).*\n', "", text)  # One part stands for all.
    text = re.sub(r"(?m)^(# \w+ )?hostengine_usage_\w+_total.*\n", "", text)  # They come with the first charge.
    for card in engine.machine.world.cards:
        text = text.replace(card.uuid, f"GPU-{card.slot}")
    moving = r"(?m)^((?:DCGM_FI_PROF|DCGM_FI_DEV_(?!XID|ROW|PCIE|FB_RES)|hostengine_\w+_seconds|process_).*) \S+$"
    return re.sub(moving, r"\1 1", re.sub(r'version="[\d.]+",simulated', 'version="1",simulated', text))


def test_the_golden_scrape(pair, kubelet, tmp_path):
    """After a change that is meant, run this with UPDATE_GOLDEN=1 and read the difference."""
    (tmp_path / "counters.csv").write_text(DEFAULT_FILE.read_text() + "".join(f"{name}, gauge\n" for name in COMPUTED))
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/1.2").write_text("4711\n")
    kubelet.pods = [pod("trainer", "nvidia0")]
    flags = ("-f", tmp_path / "counters.csv", "--hpc-job-mapping-dir", tmp_path / "jobs")
    engine = pair(*flags, "-k", "--pod-resources-kubelet-socket", kubelet.socket)
    for slot in range(2):
        engine.machine.set_value(slot, "clock_events", 0x200)  # A reason that has no series.
    until(engine.start(env=os.environ | {"NODE_NAME": "node7"}).reporting, [0, 1])
    until(lambda: ("trainer",) in labelled(engine, TEMP, "pod"))
    engine.machine.raise_xid(0, 48)
    until(lambda: len(engine.series("hostengine_health_incident")) == len(engine.series("DCGM_EXP_P2P_STATUS")) == 2)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(steady(engine))
    until(lambda: steady(engine).splitlines(), GOLDEN.read_text().splitlines())


@needs("promtool")
def test_promtool_objects_only_to_the_style_of_the_inherited_names():
    complaints = run(["promtool", "check", "metrics"], exits=3, input=GOLDEN.read_text()).stderr.splitlines()
    assert [line for line in complaints if not (line.startswith("DCGM_") and re.search(INHERITED_STYLE, line))] == []
    series = [line.rpartition(" ")[0] for line in GOLDEN.read_text().splitlines() if not line.startswith("#")]
    assert len(set(series)) == len(series)


def test_the_counters_are_reloaded_and_a_bad_file_keeps_the_old_ones(prepare, tmp_path):
    def names():
        return re.findall(r"# TYPE (DCGM\S+)", engine.scrape())

    file = tmp_path / "counters.csv"
    file.write_text(f"{TEMP}, gauge, Heat \\ cold.")
    engine = prepare("-f", file, "--log-format", "json").start()
    until(names, [TEMP])
    file.write_text(f"{USED}, gauge, Used.")
    until(names, [USED])
    file.write_text(f"{USED}, gauge, Used.\nDCGM_FI_DEV_SM_CLOK, gauge, Clock.")
    engine.process.send_signal(signal.SIGHUP)
    until(lambda: failing(engine), ["counters"])
    assert "line 2" in engine.events("counters_refused")[0]["message"]
    assert names() == [USED]
    file.write_text("DCGM_FI_DEV_SM_CLOCK, gauge, Clock.")
    until(lambda: (names(), failing(engine)), (["DCGM_FI_DEV_SM_CLOCK"], []))
    assert any("line 2" in json.loads(line)["msg"] for line in engine.log.splitlines())


def test_counts_leave_their_window(prepare, tmp_path):
    (tmp_path / "counters.csv").write_text("DCGM_EXP_XID_ERRORS_COUNT, gauge\nDCGM_EXP_CLOCK_EVENTS_COUNT, gauge")
    engine = prepare(
        "-f", tmp_path / "counters.csv", "-x", 5000, "--clock-events-count-window-size", 2000, "-d", "g:1"
    ).start()
    until(engine.states)
    engine.machine.set_value(1, "clock_events", 0x88)
    for _ in range(2):
        engine.machine.raise_xid(1, 13)
    until(lambda: [(s.labels.get("xid"), s.value) for s in engine.series("DCGM_EXP_XID_ERRORS_COUNT")], [("13", 2)])
    until(
        lambda: labelled(engine, "DCGM_EXP_CLOCK_EVENTS_COUNT", "clock_event"), [("hw_power_brake",), ("hw_slowdown",)]
    )
    until(lambda: engine.value("DCGM_EXP_XID_ERRORS_COUNT"), 0)


@pytest.mark.parametrize(
    ("devices", "used", "heat"),
    [
        ("g", [("0", ""), ("1", "")], [("0", ""), ("1", "")]),
        ("g:1", [("1", "")], [("1", "")]),
        ("i:8", [("1", "2")], [("1", "2")]),
        ("g:0+i:8", [("0", ""), ("1", "2")], [("0", ""), ("1", "2")]),
    ],
)
def test_device_selection_and_the_older_labels(pair, devices, used, heat):
    engine = pair("-d", devices, "-o", "--rbmn", "--hostname-label", "hostname").start()
    until(lambda: [labelled(engine, name, "gpu", "GPU_I_ID") for name in (USED, TEMP)], [used, heat])
    labels = engine.series(TEMP)[0].labels
    assert (labels.keys() & {"uuid", "UUID", "hostname", "Hostname"}, " " in labels["modelName"]) == (
        {"uuid", "hostname"},
        False,
    )


def test_pods_label_whole_gpus_and_instances_and_a_dead_kubelet_costs_only_that(pair, kubelet):
    engine = pair("-k", "--pod-resources-kubelet-socket", kubelet.socket, "--nvidia-resource-names", "ours/gpu").start()
    uuid = until(engine.client.instances)[1]["uuid"]
    kubelet.pods = [
        pod('a"\nb', engine.client.gpu(0)["uuid"], resource="ours/gpu"),
        pod("slice", uuid, resource="nvidia.com/mig-3g.40gb"),
        pod("gke", "nvidia1/gi2/vgpu0"),
        pod("network", "nvidia0", resource="example/nic", namespace="zone"),
    ]
    held = [("0", "", 'a"\nb', "team", "main"), ("1", "1", "slice", "team", "main"), ("1", "2", "gke", "team", "main")]
    until(lambda: labelled(engine, USED, "gpu", "GPU_I_ID", "pod", "namespace", "container"), held)
    kubelet.stop()
    until(lambda: (labelled(engine, USED, "pod"), failing(engine)), ([("",)] * 3, ["kubelet"]))
    kubelet.start()
    until(lambda: labelled(engine, USED, "gpu", "GPU_I_ID", "pod", "namespace", "container"), held)


@pytest.mark.parametrize(
    ("is_virtual", "found"), [("true", [("a", "0"), ("a", "1"), ("b", "2")]), ("false", [("b", "")])]
)
def test_a_shared_gpu(prepare, kubelet, is_virtual, found):
    flags = ("-k", "--pod-resources-kubelet-socket", kubelet.socket, f"--kubernetes-virtual-gpus={is_virtual}")
    engine = prepare(*flags, "-d", "g:0")
    uuid = engine.machine.world.cards[0].uuid
    kubelet.pods = [pod("a", f"{uuid}::0", f"{uuid}::1"), pod("b", f"{uuid}::2", resource="nvidia.com/gpu.shared")]
    engine.start(env={name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES")})
    until(lambda: labelled(engine, TEMP, "pod", "vgpu"), found)


def test_job_files_by_uuid_are_text_and_a_link_is_not_followed(pair, tmp_path):
    engine = pair("--hpc-job-mapping-dir", jobs := tmp_path / "jobs").start()
    uuid = until(engine.client.instances)[3]["uuid"]
    jobs.mkdir()
    (jobs / engine.client.gpu(0)["uuid"]).write_bytes('7\r\n\r\n7\r\nsay "hé"\\\r\n'.encode("utf-8-sig"))
    (jobs / uuid).write_text("8")
    (jobs / "1.2").write_text("8\n9")
    (jobs / "1.1").symlink_to(engine.state_dir / "token")
    found = [("0", "", "7"), ("0", "", 'say "hé"\\'), ("1", "1", ""), ("1", "2", "8"), ("1", "2", "9")]
    until(lambda: (labelled(engine, USED, "gpu", "GPU_I_ID", "hpc_job"), failing(engine)), (found, ["job_mapping"]))


@pytest.mark.parametrize(("numbering", "later"), [(None, None), ("id", "1"), ("index", "2"), ("minor", "1")])
def test_a_numbered_file_never_puts_a_job_on_another_gpu(prepare, tmp_path, numbering, later):
    def jobs():
        return {job: gpu for job, gpu in labelled(engine, TEMP, "hpc_job", "gpu") if job}

    (folder := tmp_path / "jobs").mkdir()
    (folder / "2").write_text("early")
    engine = prepare(
        "--hpc-job-mapping-dir", folder, *["--hpc-job-mapping-numbering", numbering] * bool(numbering)
    ).start()
    until(jobs, {"early": "2"})
    engine.unbind(0)
    until(lambda: engine.client.gpu(2)["index"], 1)
    (folder / "1").write_text("later")
    until(
        lambda: (jobs(), failing(engine)),
        ({"early": "2", "later": later}, []) if later else ({"early": "2"}, ["job_mapping"]),
    )


def test_tls_and_passwords_follow_their_file(prepare, tmp_path):
    def issue(more=""):
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        users = f"basic_auth_users:\n  prometheus: {bcrypt.hashpw(b'open', bcrypt.gensalt(4)).decode()}\n"
        (tmp_path / "web.yml").write_text(
            f"{users}tls_server_config: {{cert_file: both.pem, key_file: both.pem{more}}}"
        )
        return authority, ssl.create_default_context(cafile=tmp_path / "ca.pem")

    def status(context, *login):
        try:
            return httpx.get(
                f"{engine.metrics_url}/metrics", verify=context, auth=login or None, timeout=30, trust_env=False
            ).status_code
        except (httpx.TransportError, ssl.SSLError):
            return None

    _, first = issue()
    engine = prepare("--web-config-file", tmp_path / "web.yml")
    engine.metrics_url = f"https://{engine.metrics_address}"
    engine.http = httpx.Client(verify=first, timeout=30, trust_env=False)
    engine.start()
    logins = [(), ("prometheus", "shut"), ("nobody", "open"), ("prometheus", "open")]
    assert [status(first, *login) for login in logins] == [401, 401, 401, 200]

    (tmp_path / "web.yml").write_text("basic_auth_user: {}")
    until(lambda: "not supported" in engine.log)
    assert status(first) == 401
    authority, second = issue(", client_ca_file: ca.pem, client_auth_type: RequireAndVerifyClientCert")
    until(lambda: status(first), None)
    assert status(second, "prometheus", "open") is None
    authority.issue_cert("prometheus").configure_cert(second)
    until(lambda: status(second, "prometheus", "open"), 200)


def test_a_bad_file_stops_the_start_before_anything_is_written(prepare, tmp_path):
    for flag in ("-f", "--web-config-file"):
        done = subprocess.run(prepare(flag, tmp_path / "absent").command, capture_output=True, text=True, timeout=30)
        assert (done.returncode, "absent: No such file" in done.stderr) == (1, True)
    assert not (tmp_path / "state").exists()


def test_a_metric_that_cannot_be_rendered_costs_no_other(prepare, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from hostengine.export.series import Series\n"
        "of_field = Series.of_field\n"
        "Series.of_field = lambda self, field: 1 / 0 if field.id == 252 else of_field(self, field)\n"
    )
    engine = prepare().start(env=os.environ | {"PYTHONPATH": str(tmp_path)})
    until(engine.reporting, [0, 1, 2])
    assert (engine.reporting(USED), engine.value("hostengine_render_failures") > 0) == ([], True)
    engine.stop()


def test_a_numbered_file_from_before_a_restart_labels_nothing_while_a_gpu_is_gone(prepare, tmp_path):
    (tmp_path / "1").write_text("4711")
    engine = prepare("--hpc-job-mapping-dir", tmp_path).start()
    until(lambda: ("1", "4711") in labelled(engine, TEMP, "gpu", "hpc_job"))
    engine.unbind(0)
    engine.client.create_group("stores the slots")
    engine.restart()
    until(lambda: (labelled(engine, TEMP, "hpc_job"), failing(engine)), ([("",)] * 2, ["job_mapping"]))

"""What the Helm chart renders. tests/schedulers/test_chart.py installs it."""

import json
import re
import sys

import pytest
import yaml

from dcgmi_py import __version__
from hostengine.options import parse
from tests.harness import PROJECT, can_unshare, needs, run

pytestmark = needs("helm")

CHART = PROJECT / "deploy/helm"
EVERYTHING = {
    "repair": {"level": "reboot", "drain": "cordon", "rebootSentinel": "/run/kured/reboot"},
    "config": "# é {{ .Values }}\nrepair: {evict_after_s: 0, isolate_gpus: true}\n",
    "counters": 'DCGM_FI_DEV_GPU_TEMP, gauge, "Heat, in C"\n',
    "pods": {"labels": True, "uid": True, "virtualGpus": True},
    "serviceMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
    "dashboards": {"enabled": True},
}


def template(values, chart=CHART, exits=0):
    return run(["helm", "template", "hostengine", chart, "-f", "-"], exits, input=json.dumps(values))


def render(values, kind, chart=CHART):
    return [each for each in yaml.safe_load_all(template(values, chart).stdout) if each and each["kind"] == kind]


def pod_of(daemon_set):
    return daemon_set["spec"]["template"]["spec"]


def engine_of(values):
    return pod_of(*render(values, "DaemonSet"))["containers"][0]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_lint(values):
    run(["helm", "lint", "--strict", CHART, "-f", "-"], input=json.dumps(values))


def test_the_chart_has_the_engines_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"repair": {"level": "restart"}}, "level"),
        ({"repair": {"level": True}}, "level"),
        ({"repair": {"levle": "drain"}}, "levle"),
        ({"repair": {"rebootSentinel": "/var/run/reboot-required"}}, "rebootSentinel"),
        ({"allowReset": "false"}, "allowReset"),
        ({"extraArgs": ["--repair=reboot"]}, "extraArgs"),
        ({"config": "flags: {repair: reboot}"}, "set repair.level"),
        ({"config": "a: [b"}, "config is not a YAML mapping"),
    ],
)
def test_a_bad_value_is_named(values, complaint):
    assert complaint in template(values, exits=1).stderr


def test_the_engine_takes_the_flags_and_the_files(tmp_path):
    files = next(each for each in render(EVERYTHING, "ConfigMap") if each["metadata"]["name"] == "hostengine")["data"]
    assert files == {"hostengine.yaml": EVERYTHING["config"], "counters.csv": EVERYTHING["counters"]}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = engine_of(EVERYTHING)["args"]
    given = parse([re.sub(r"=(/host\b|/etc/hostengine/config)", f"={tmp_path}", flag) for flag in flags])
    assert (given.scheduler, given.repair, given.config.repair.isolate_gpus) == ("kubernetes", "reboot", True)
    assert given.driver_roots == [tmp_path / "run/nvidia/driver", tmp_path]


@pytest.mark.parametrize(
    ("values", "writable"),
    [
        ({}, []),
        ({"repair": {"level": False}}, []),  # An unquoted `off`.
        ({"repair": {"level": "drain"}}, []),
        ({"allowReset": True}, ["/host/sys"]),
        ({"repair": {"level": "reset"}}, ["/host/sys"]),
        ({"repair": {"level": "reboot"}}, ["/host/sys", "/host/run"]),
    ],
)
def test_the_host_is_writable_only_as_far_as_the_site_allows(values, writable):
    mounts = [each for each in engine_of(values)["volumeMounts"] if each["mountPath"].startswith(("/host", "/sys"))]
    assert [each["mountPath"] for each in mounts if not each["readOnly"]] == writable


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a private mount namespace")
def test_the_pod_cannot_write_to_sysfs_and_shares_the_two_sockets_with_the_host(tmp_path):
    words = ["unshare", "-rm", sys.executable, "-m", "tests.deploy.containers", "kubernetes", tmp_path]
    done = run(words, cwd=PROJECT, input=json.dumps(*render({}, "DaemonSet")))
    assert json.loads(done.stdout) == {"writable": [], "persistenced_before_it_runs": False, "api_on_the_host": True}


def test_by_default_the_pod_has_all_that_the_plain_manifests_has():
    plain = pod_of(next(yaml.safe_load_all((PROJECT / "deploy/kubernetes/hostengine.yaml").read_text())))
    charted = pod_of(*render({}, "DaemonSet"))
    assert charted["nodeSelector"] == plain["nodeSelector"]
    assert [each for each in plain["volumes"] if each not in charted["volumes"]] == []
    for key in ("args", "volumeMounts"):
        assert [each for each in plain["containers"][0][key] if each not in charted["containers"][0][key]] == []
    assert charted["containers"][0]["resources"] == plain["containers"][0]["resources"]


def test_a_packaged_chart_has_the_rules_and_dashboards_of_grafana(tmp_path):
    run(["helm", "package", CHART, "--destination", tmp_path])
    (package,) = tmp_path.iterdir()
    (rules,) = render(EVERYTHING, "PrometheusRule", package)
    assert rules["spec"] == yaml.safe_load((PROJECT / "grafana/alerts.yml").read_text())
    (dashboards,) = render({"dashboards": {"enabled": True}}, "ConfigMap", package)
    files = (PROJECT / "grafana/dashboards").iterdir()
    assert dashboards["data"] == {f"hostengine-{file.name}": file.read_text() for file in files}


def test_dcgms_protocol_is_opened_to_pods_only_if_asked_and_each_reaches_its_own_node():
    assert len(render({}, "Service")) == 1
    values = {"dcgm": {"enabled": True, "allowChangesFrom": ["10.1.0.0/16"]}}
    settings = parse([flag for flag in engine_of(values)["args"] if flag.startswith("--dcgm")]).dcgm
    assert (settings.listen, list(map(str, settings.trusted))) == (("", 5555), ["10.1.0.0/16"])
    services = {each["metadata"]["name"]: each["spec"] for each in render(values, "Service")}
    assert services["hostengine-dcgm"]["internalTrafficPolicy"] == "Local"

import pytest

from hostengine.options import parse


def test_a_flag_beats_its_variable_and_a_variable_the_default(monkeypatch):
    for name, value in {"INTERVAL": "30000", "LISTEN": "[::1]:9401", "KUBERNETES": "true", "NO_HOSTNAME": "1"}.items():
        monkeypatch.setenv(f"DCGM_EXPORTER_{name}", value)
    given = parse([])
    assert (given.export.interval_s, given.metrics_listen, given.export.hostname_labels) == (30, ("::1", 9401), ())
    assert given.export.kubernetes.socket.endswith("kubelet.sock")
    given = parse(["-c", "500", "-a", ":9500", "--kubernetes=false", "-d", "g:0,2-4", "--rbmn"])
    assert (given.export.interval_s, given.metrics_listen, given.export.kubernetes) == (0.5, ("", 9500), None)
    assert [number for number in range(6) if given.export.devices.has(number)] == [0, 2, 3, 4]


def test_what_asks_for_nothing_is_taken(monkeypatch):
    plain = parse([])
    monkeypatch.setenv("DCGM_EXPORTER_CONFIGMAP_DATA", "none")
    assert parse(["-s", "f", "--enable-pprof=false", "--enable-gpu-bind-unbind-watch"]) == plain


@pytest.mark.parametrize(
    ("words", "variable", "cause"),
    [
        (["-r", "node7:5555"], None, "--remote-hostengine-info: not supported"),
        (["--kubernetes-enable-dra"], None, "--kubernetes-enable-dra: not supported"),
        (["-d", "g:4-2"], None, "backwards"),
        (["-d", "f:1"], None, "g:0,2-4"),
        (["--kubernetes-pod-label-allowlist-regex", "("], None, "regular expression"),
        (
            [],
            "KUBERNETES_ENABLE_DRA",
            "$KUBERNETES_ENABLE_DRA, which stands for --kubernetes-enable-dra: not supported",
        ),
        ([], "DCGM_EXPORTER_INTERVAL", "from 10 to"),
    ],
)
def test_a_flag_or_a_variable_that_cannot_be_followed_is_refused_by_name(monkeypatch, capsys, words, variable, cause):
    if variable:
        monkeypatch.setenv(variable, "true")
    with pytest.raises(SystemExit):
        parse(words)
    assert cause in capsys.readouterr().err


def test_a_list_may_repeat():
    given = parse(["-k", "--nvidia-resource-names", "a/x,b/y", "--nvidia-resource-names", "c/z"])
    assert given.export.kubernetes.resources == ("a/x", "b/y", "c/z")

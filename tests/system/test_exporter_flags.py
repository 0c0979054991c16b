"""What dcgm-exporter's flags do to a running engine."""

import os
import socket

import httpx

from tests.harness import until


def test_the_log_names_what_has_no_effect_and_a_missing_config_map_leaves_the_file_in_force(prepare, tmp_path):
    (tmp_path / "web.yml").touch()
    engine = prepare("-r", "localhost:5555", "-m", "team:counters", "-web-config-file", tmp_path / "web.yml")
    engine.start(env=os.environ | {"KUBERNETES_SERVICE_HOST": ""})
    until(engine.reporting, [0, 1, 2])
    until(lambda: "--configmap-data team:counters: only an engine that runs in a pod" in engine.log)
    assert "--remote-hostengine-info has no effect" in engine.log
    assert "sets up no TLS" in engine.log


def test_a_socket_from_systemd_is_served_under_the_rate_limit(prepare, tmp_path):
    (tmp_path / "web.yml").write_text(
        "rate_limit: {interval: 1h, burst: 20}\nhttp_server_config: {headers: {X-Frame-Options: deny}}"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        as_systemd = ("sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh")
        engine = prepare("--web-systemd-socket", "--web-config-file", tmp_path / "web.yml", wrapper=as_systemd)
        engine.metrics_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        engine.start(stdin=listener)
    with httpx.Client(timeout=30, trust_env=False) as http:
        answers = [http.get(f"{engine.metrics_url}/metrics") for _ in range(21)]
    assert answers[0].status_code == 200
    assert answers[0].headers["X-Frame-Options"] == "deny"
    assert answers[-1].status_code == 429

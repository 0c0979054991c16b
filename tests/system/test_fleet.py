"""`dcgmi_py fleet` against simulated engines: on their ports, through a real sshd, and under TLS."""

import getpass
import json
import os
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest
import trustme

from dcgmi_py import Client, Refused, Unreachable
from tests.harness import command, free_address, needs, run, until

SSHD = shutil.which("sshd") or "/usr/sbin/sshd"


def fleet(subcommand, hosts, *words, exits=0, **environment):
    flags = ["--hosts", ",".join(hosts), "--timeout", "50"]
    return run([command("dcgmi_py"), "fleet", subcommand, *flags, *words], exits, env=os.environ | environment).stdout


def rows(subcommand, hosts, *words, **options):
    return json.loads(fleet(subcommand, hosts, "--format", "json", *words, **options))


def test_a_fleet_is_compared_joined_and_maintained(cluster, tmp_path):
    hosts = [f"unix://{engine.client.node()['socket']}" for engine in cluster]
    dead = free_address()
    assert "(3): healthy, 2 x" in fleet("status", hosts, "--strict")

    for engine in cluster[:2]:
        engine.client.start_job("7")
    text = fleet("job", [*hosts, dead], "7", exits=235)
    assert "(total)" in text
    assert f"1 host: {hosts[2]}" in text
    assert f"{dead} (1): missing from the total, NO ANSWER" in text
    assert f"{dead} (1): missing from the total" in fleet("usage", [*hosts, dead], exits=235)

    script = f"test ! -e {tmp_path}/ran && touch {tmp_path}/ran"
    assert {row["maintenance"] for row in rows("maintenance", [*hosts, dead], "--", "true", exits=235)} == {
        "not_started"
    }
    rolled = rows("maintenance", hosts, "--canary", hosts[1], "--", "sh", "-c", script, exits=1)
    assert [row["maintenance"] for row in rolled] == ["failed", "done", "not_started"]

    cluster[2].machine.set_value(1, "links_down", 2)
    cluster[2].machine.raise_xid(0, 79)
    until(cluster[2].client.incidents)
    found = until(lambda: [row for row in rows("status", hosts) if "gpu.nvlinks_up" in row["odd"]])
    assert [(row["host"], row["overall"]) for row in found] == [(hosts[2], "failure")]


@pytest.fixture
def ssh(tmp_path, spawn):
    """The variables that lead `dcgmi_py` to an sshd on loopback, which has keys of its own, as the host `node1`."""
    port = free_address().partition(":")[2]
    for name in ("host", "user"):
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name])
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {tmp_path}/host", "PidFile none", "StrictModes no"]
    (tmp_path / "sshd").write_text("\n".join([*settings, f"AuthorizedKeysFile {tmp_path}/user.pub", ""]))
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    options = ["Hostname 127.0.0.1", f"Port {port}", f"User {getpass.getuser()}", f"IdentityFile {tmp_path}/user"]
    options += ["IdentitiesOnly yes", "IdentityAgent none", f"UserKnownHostsFile {tmp_path}/known"]
    (tmp_path / "ssh").write_text("\n".join([*options, ""]))
    # As root it needs the folder /run/sshd, which it gets in a /run of its own.
    own_run = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"', "sh"]
    wrapper = own_run if os.geteuid() == 0 and not os.path.isdir("/run/sshd") else []
    server = spawn([*wrapper, SSHD, "-D", "-e", "-f", tmp_path / "sshd"])

    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(port)))

    until(listens)
    return {"DCGMI_SSH": f"ssh -F {tmp_path}/ssh", "DCGMI_REMOTE_COMMAND": command("dcgmi_py")}


@needs(SSHD)
def test_ssh_reaches_the_socket_and_checks_the_host_key(engine, ssh, tmp_path):
    address = f"ssh://node1{engine.client.node()['socket']}"
    assert rows("diag", [address], "-r", "1", **ssh)[0]["overall"] == "healthy"
    run([command("dcgmi_py"), "bundle", "--host", address, "-o", tmp_path / "node.tar.gz"], env=os.environ | ssh)
    script = ["sh", "-c", 'printf %s "$1" > "$0"', tmp_path / "said", "--host a; $b"]
    run([command("dcgmi_py"), "maintenance", "--host", address, "--", *script], env=os.environ | ssh)
    assert (tmp_path / "said").read_text() == "--host a; $b"

    (tmp_path / "known").write_text("")
    assert "Host key verification failed" in rows("status", [address], exits=235, **ssh)[0]["error"]


def test_only_a_certificate_of_the_admins_ca_stands_for_the_token(prepare, tmp_path, monkeypatch):
    monkeypatch.delenv("DCGMI_TOKEN", raising=False)
    site = trustme.CA()
    admins = trustme.CA()
    site.cert_pem.write_to_path(tmp_path / "site")
    admins.cert_pem.write_to_path(tmp_path / "admins")
    for name, issuer in (("node", site), ("admin", admins)):
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    flags = ["--tls-cert", tmp_path / "node", "--tls-key", tmp_path / "node", "--tls-admin-ca", tmp_path / "admins"]
    address = f"https://{prepare(*flags).start().address}"

    def client(name):
        return Client(address, ca_file=str(tmp_path / "site"), cert_file=name and str(tmp_path / name))

    assert client("admin").create_group("a")["name"] == "a"
    with pytest.raises(Unreachable):
        client("node").create_group("b")
    with pytest.raises(Refused, match="token"):
        client(None).create_group("c")
    files = ["--ca-file", tmp_path / "site", "--cert-file", tmp_path / "admin"]
    assert rows("usage", [address], *files)[0]["reachable"]
    assert rows("maintenance", [address], *files, "--", "true")[0]["maintenance"] == "done"

    context = ssl.create_default_context(cafile=tmp_path / "site")
    request = {"url": f"{address}/v1/groups", "json": {"name": "d"}, "verify": context, "trust_env": False}
    assert httpx.post(**request).status_code == 401
    context.load_cert_chain(tmp_path / "admin")
    assert httpx.post(**request, headers={"Origin": "https://page.example"}).status_code == 401


def test_the_simulated_fleet_gets_a_fault_and_cleans_up(tmp_path, spawn):
    address = free_address()
    free_address()  # For its metrics.
    flags = ["--nodes", 1, "--port", address.partition(":")[2], "--fault-after", 0, "--state-dir", tmp_path]
    process = spawn([command("hostengine-sim"), "fleet", "--preset", "gb10", *flags], stdout=subprocess.PIPE)
    assert any("it has failed" in line for line in process.stdout)
    until(lambda: Client(address).node_health()["overall"], "failure")
    process.terminate()
    assert process.wait(30) == 0
    assert os.listdir(tmp_path) == ["token"]

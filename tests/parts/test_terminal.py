"""The real command, against a server whose answers have control characters in them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dcgmi_py import output, terminal
from dcgmi_py.exits import exit_for
from tests.harness import command, run

TEXT = "a\x1b]0;title\x07\r\x9b2Jé"
SHOWN = "a?]0;title???2Jé"
GROUP = {"id": 1, "name": TEXT, "entities": [], "pending": [], "removed": []}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.path == "/v1/groups"
        self.send_response(200 if is_known else 409)
        self.end_headers()
        self.wfile.write(json.dumps([GROUP] if is_known else {"code": "conflict", "message": TEXT}).encode())


@pytest.fixture
def cli():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        host = f"--host=127.0.0.1:{server.server_port}"
        yield lambda *words, exits=0: run([command("dcgmi_py"), *words, host], exits)
        server.shutdown()


def test_a_table_shows_no_control_character_and_json_stays_exact(cli):
    assert SHOWN in cli("group", "-l").stdout
    assert json.loads(cli("group", "-l", "--format=json").stdout) == [GROUP]


def test_a_refusal_shows_none(cli):
    assert cli("discovery", "-l", exits=exit_for("conflict")).stderr == f"Error: {SHOWN}\n"


def test_a_line_of_progress_keeps_only_its_own(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with terminal.filtered_output():
        output.progress(TEXT)
    assert capsys.readouterr().err == f"\r\x1b[K{SHOWN}"

import json
import os
import re
import socket
from contextlib import ExitStack, closing
from itertools import islice

import pytest
import trustme

from dcgmi_py import Client, Refused, Unreachable
from hostengine.core import limits
from tests.harness import POWER, POWER_LIMIT, TEMP, command, needs, run, until

WATCH = {"group": 0, "fields": [TEMP], "interval_s": 1, "max_age_s": 60}
BAD_REQUESTS = [
    ("POST", "/v1/groups", {"name": "a", "entities": ["gpu:0", "gpu:77"]}, 404, "77"),
    ("POST", "/v1/groups", {"name": "a", "entities": ["fan:0"]}, 422, "fan:0"),
    ("POST", "/v1/groups", {"name": "a", "entities": "gpu:0"}, 422, "entities"),
    ("POST", "/v1/groups", {"name": "a", "entities": [True]}, 422, "entities.0"),
    ("POST", "/v1/groups", {"name": "a", "entities": [0] * 2000}, 422, "1024"),
    ("POST", "/v1/groups", {"name": "a", "entitys": []}, 422, "entitys"),
    ("POST", "/v1/groups", {"name": 5}, 422, "name"),
    ("POST", "/v1/groups", {"name": "\ud800"}, 422, "name"),
    ("POST", "/v1/groups", {"\ud800": 1, "name": "a"}, 422, "string"),
    ("POST", "/v1/groups", {}, 422, "name"),
    ("POST", "/v1/groups", [], 422, "body"),
    ("POST", "/v1/groups", b"", 422, "body"),
    ("POST", "/v1/groups", b'{"name": ', 422, "not JSON"),
    ("POST", "/v1/groups", b"\xff\xfe\xfd", 422, "not JSON"),
    ("POST", "/v1/groups", b"[" * 100_000, 422, "not JSON"),
    ("POST", "/v1/groups/0/entities", {"entities": [0]}, 409, "group 0"),
    ("POST", "/v1/field-groups", {"name": "a", "fields": []}, 422, "fields"),
    ("POST", "/v1/watches", WATCH | {"group": 99}, 404, "99"),
    ("POST", "/v1/watches", WATCH | {"group": "0"}, 422, "group"),
    ("POST", "/v1/watches", WATCH | {"fields": [TEMP, "DCGM_FI_NOPE"]}, 404, "DCGM_FI_NOPE"),
    ("POST", "/v1/watches", WATCH | {"fields": [1.5]}, 422, "fields.0"),
    ("POST", "/v1/watches", WATCH | {"field_group": 4}, 422, "either"),
    ("POST", "/v1/watches", WATCH | {"interval_s": 0}, 422, "0.01"),
    ("POST", "/v1/watches", WATCH | {"interval_s": float("nan")}, 422, "interval_s"),
    ("POST", "/v1/watches", WATCH | {"max_age_s": float("inf")}, 422, "max_age_s"),
    ("POST", "/v1/watches", WATCH | {"max_age_s": -1}, 422, "max_age_s"),
    ("POST", "/v1/watches", WATCH | {"max_age_s": 10**400}, 422, "max_age_s"),
    ("POST", "/v1/watches", WATCH | {"interval_s": 0.01, "max_age_s": 10**6}, 409, "budget"),
    ("DELETE", "/v1/watches/7", b"", 404, "7"),
    ("DELETE", "/v1/slots/nowhere", b"", 404, "nowhere"),
    ("GET", "/v1/groups/first", b"", 422, "group"),
    ("GET", f"/v1/groups/{10**30}", b"", 404, "no group"),
    ("GET", "/v1/gpus/9/fields/150/samples", b"", 404, "9"),
    ("GET", "/v1/gpus/*/fields/150/samples", b"", 422, "3 GPUs"),
    ("GET", "/v1/gpus/0/fields/99999/samples", b"", 404, "99999"),
    ("GET", "/v1/gpus/0/fields/150/samples?since=nan", b"", 422, "since"),
    ("GET", "/v1/samples/stream", b"", 422, "fields"),
    ("GET", "/v1/samples/stream?fields=150&interval_s=nan", b"", 422, "interval_s"),
    ("GET", "/v1/samples/stream?fields=150&group=5", b"", 404, "5"),
    ("GET", "/v1/samples/stream?fields=150&entities=*,99", b"", 404, "99"),
    ("GET", "/v1/events?since=-1", b"", 422, "since"),
    ("GET", "/v1/nothing", b"", 404, "/v1/nothing"),
    ("PUT", "/v1/groups", {}, 405, "PUT"),
]


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def test_bad_requests_name_their_cause_and_change_nothing(engine):
    for method, path, body, status, word in BAD_REQUESTS:
        response = engine.send(method, path, content=body if isinstance(body, bytes) else json.dumps(body))
        assert (response.status_code, response.json().keys()) == (status, {"code", "message"}), (path, response.text)
        assert word in response.json()["message"]
    assert (len(engine.client.groups()), engine.client.field_groups(), engine.client.watches()) == (1, [], [])
    assert engine.client.create_group("first")["id"] == 2


def test_every_change_in_the_openapi_document_needs_the_token_and_has_a_client_method(engine):
    paths = engine.http.get("/openapi.json").json()["paths"]
    operations = [(method, path, details) for path, methods in paths.items() for method, details in methods.items()]
    assert len(operations) > 20
    stream = paths["/v1/samples/stream"]["get"]["responses"]
    assert [list(answer["content"]) for answer in stream.values()] == [["text/event-stream"], ["application/json"]]
    for method, path, details in operations:
        assert hasattr(Client, details["operationId"].removeprefix("get_").removeprefix("list_"))
        assert ("security" in details) == (
            method != "get" or details["operationId"] in ("get_process", "get_maintenance")
        )
        for token in ([], ["Bearer wrong"], [f"Basic {engine.token}"]) if "security" in details else ():
            response = engine.http.request(method, path, headers=[("Authorization", text) for text in token])
            assert (response.status_code, response.json()["code"]) == (401, "unauthorized")


def test_the_metrics_port_is_read_only(engine):
    assert engine.send("POST", f"http://{engine.metrics_address}/v1/driver/detach").status_code == 405
    assert engine.probe("/v1/gpus") == 404


def test_a_large_body_gets_413_before_it_is_sent(engine):
    with connect(engine.address) as connection:
        connection.sendall(b"POST /v1/groups HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (limits.BODY_BYTES + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert engine.send("POST", "/v1/groups", content=iter([b" " * 2**19] * 3)).status_code == 413
    assert engine.send("POST", "/v1/groups", content=b'{"name": "a"}'.ljust(limits.BODY_BYTES)).status_code == 201


def test_stalled_clients_hold_up_nobody(engine):
    stalled = [
        f"POST /v1/groups HTTP/1.1\r\nAuthorization: Bearer {engine.token}\r\nContent-Length: 50\r\n\r\n{{",
        "GET /v1/samples/stream?fields=130,150,155&interval_s=0.01 HTTP/1.1\r\n\r\n",
        "GET /v1/gp",
    ]
    with ExitStack() as stack:
        for text in stalled * 10:
            stack.enter_context(connect(engine.address)).sendall(text.encode())
        for _ in range(600):
            stack.enter_context(connect(engine.metrics_address))
        assert engine.client.create_group("team")["id"] == 2
        assert engine.reporting() == [0, 1, 2]


def test_a_watch_has_a_value_when_it_is_created_and_none_once_deleted(engine):
    client = engine.client
    assert client.samples(0, POWER_LIMIT) == []
    watch = client.create_watch(0, ["DCGM_FI_DEV_POWER_MGMT_LIMIT", 85, 140], interval_s=0.01, max_age_s=60)
    assert (client.watch(watch["id"])["fields"], client.samples(0, 85)[0]["value"]) == (
        [160, 85, 140],
        "96.00.74.00.01",
    )
    samples = until(lambda: (found := client.samples(0, POWER_LIMIT))[5:] and found)
    assert {sample["value"] for sample in samples} == {300}
    assert client.samples(0, POWER_LIMIT, since=samples[2]["time"])[0] == samples[3]
    assert client.samples(0, 140) == []
    client.delete_watch(watch["id"])
    assert client.samples(0, POWER_LIMIT) == []


def test_a_stream_gives_values_or_reasons_and_its_watch_ends_with_it(engine):
    with closing(
        Client(engine.address).stream_samples([POWER, 53, POWER_LIMIT], entities=[1], interval_s=0.05)
    ) as rounds:
        readings = (found["rows"][0]["readings"] for found in rounds)
        first = next(readings)
        until(lambda: next(readings)[0]["value"] != first[0]["value"])
        assert engine.client.samples(1, POWER_LIMIT)
    assert first[0]["value"] is not None
    assert first[1] == {"field": 53, "value": None, "reason": "not_supported"}
    until(lambda: engine.client.samples(1, POWER_LIMIT), [])


def test_streams_are_limited(engine):
    with ExitStack() as stack:
        for _ in range(limits.STREAMS):
            next(stack.enter_context(closing(engine.client.stream_events(since=0))))
        with pytest.raises(Refused, match="limit of 64"):
            next(engine.client.stream_samples([TEMP]))
    until(lambda: engine.value("hostengine_streams"), 0)


def test_the_event_stream_resumes(engine):
    last = engine.client.events()[-1]["seq"]
    with engine.http.stream("GET", "/v1/events/stream?since=0", headers={"Last-Event-ID": str(last - 1)}) as response:
        lines = (line for line in response.iter_lines() if line.startswith(("id:", "data:")))
        assert (next(lines), json.loads(next(lines)[5:])["seq"]) == (f"id: {last}", last)
        engine.sim("xid", 0, 31)
        assert (next(lines), json.loads(next(lines)[5:])["kind"]) == (f"id: {last + 1}", "xid")


def test_tls(prepare, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "engine.pem")
    assert (
        "not a PEM certificate and its key" in run(prepare("--tls-cert", ca, "--tls-key", ca).command, exits=1).stderr
    )
    engine = prepare("--tls-cert", pem, "--tls-key", pem).start()
    secure = [command("dcgmi_py"), "group", "--host", f"https://{engine.address}", "-c", "team"]
    run([*secure, "--ca-file", ca, "--token-file", engine.state_dir / "token"])
    assert "not trusted" in run(secure, exits=235).stderr
    with pytest.raises(Unreachable, match="https://"):
        engine.client.gpus()


def test_an_offer_of_http_2_does_not_cost_the_body(engine):
    headers = {"Authorization": f"Bearer {engine.token}", "Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
    assert engine.http.post("/v1/groups", headers=headers, json={"name": "team"}).status_code == 201


@needs("curl")
def test_curl_can_offer_http_2(engine):
    words = ["curl", "--http2", "--silent", "--noproxy", "*", "--header", f"Authorization: Bearer {engine.token}"]
    answer = run([*words, "--data", '{"name": "team"}', f"http://{engine.address}/v1/groups"])
    assert json.loads(answer.stdout)["name"] == "team"


def test_a_stream_ends_with_its_group(engine):
    group = engine.client.create_group("team", [0])["id"]
    rounds = engine.client.stream_samples([TEMP], group=group, interval_s=0.05)
    assert next(rounds)["rows"]
    engine.client.delete_group(group)
    with pytest.raises(Refused, match="was deleted"):
        list(islice(rounds, 1000))


def test_reads_and_scrapes_load_no_web_framework_and_no_reader_of_settings(prepare):
    engine = prepare().start(env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    engine.client.gpus()
    engine.scrape()
    imported = set(re.findall(r"\| +(\S+)$", engine.log, re.MULTILINE))
    assert "hostengine.export.page" in imported
    assert imported.isdisjoint({"fastapi", "starlette.responses", "prometheus_client", "hostengine.export.schema"})

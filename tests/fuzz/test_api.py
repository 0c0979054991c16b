"""Schemathesis on the engine's own OpenAPI document. FUZZ_SCALE=16 runs more, and FUZZ_SEED others; -s counts them."""

import json
import os
import socket
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from itertools import product
from random import Random
from urllib.parse import quote, urlencode

import jsonschema_rs
import pytest
import schemathesis
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.fuzz.scene import PLAIN, Scene
from tests.fuzz.variation import EXTREMES, blended, generated, pinned, places, replaced
from tests.harness import TEMP, drained_slurm, until

SCALE, SEED = int(os.environ.get("FUZZ_SCALE", 1)), int(os.environ.get("FUZZ_SEED", 0))
CASES = 10 * SCALE
# Each success of these starts a process, so they get fewer cases.
COSTLY = (
    "bind",
    "detach_driver",
    "finish_lease",
    "forget_slot",
    "hand_over",
    "reset",
    "start_lease",
    "take_back",
    "unbind",
)


@pytest.fixture
def webhook():
    """A port that is this test's alone."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


def variations(operation, good):
    """Functions that make a request from a good one, whose ids change as they are used up."""
    random, is_costly = Random(f"{SEED} {operation.label}"), operation.definition.raw["operationId"] in COSTLY
    yield dict
    if operation.body or operation.path_parameters or operation.query:
        for other in generated(operation, CASES // 10 if is_costly else CASES, random.getrandbits(32)):
            yield partial(blended, other=other, random=random)
    for place, extreme in product(places(good), EXTREMES):
        yield partial(replaced, place=place, new=extreme)


def send(engine, operation, request, webhook):
    def segment(name):
        return quote(str(request["path"].get(name, "-")), safe="", errors="surrogatepass").replace(".", "%2E")

    path = operation.path.format(**{parameter.name: segment(parameter.name) for parameter in operation.path_parameters})
    query = urlencode(request["query"], doseq=True, errors="surrogatepass")
    headers = {name: quote(str(value)) for name, value in request["headers"].items() if name in operation.headers}
    headers["Authorization"] = f"Bearer {engine.token}"
    content = None if request["body"] is None else json.dumps(pinned(request["body"], webhook))
    sent = engine.http.build_request(operation.method, f"{path}?{query}", headers=headers, content=content)
    return engine.http.send(sent, stream=True)


def check(engine, operation, response):
    if not response.headers.get("content-type", "").startswith("text/event-stream"):
        response.read()
        assert response.status_code < 500
        case = operation.Case(path_parameters={parameter.name: 0 for parameter in operation.path_parameters})
        case.validate_response(response, checks=[content_type_conformance, response_schema_conformance])
        return
    engine.client.inject(PLAIN, TEMP, 50)  # So that no stream is quiet.
    data = next(line for line in response.iter_lines() if line.startswith("data:")).removeprefix("data:")
    schema = operation.definition.raw["responses"]["200"]["content"]["text/event-stream"]["schema"]
    jsonschema_rs.validate(schema | {"components": operation.schema.raw_schema["components"]}, json.loads(data))


def test_no_request_breaks_the_engine_or_gets_an_undocumented_answer(prepare, tmp_path, webhook):
    flags, wrapper = drained_slurm(tmp_path)
    server = prepare("--actions-dir", tmp_path / "actions", *flags, preset="h100", wrapper=wrapper)
    for slot in range(4, 8):
        server.machine.remove(slot, 5)
    until(server.start().reporting, [0, 1, 2, 3])
    config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json(), config=config)
    assert "unknown_gpu" in schema.raw_schema["components"]["schemas"]["Error"]["properties"]["code"]["enum"]
    scene, statuses = Scene(server, webhook), defaultdict(Counter)
    # The reads come last, to show what the changes have left behind.
    for operation in sorted((found.ok() for found in schema.get_all_operations()), key=lambda o: o.method == "get"):
        good = scene.good_request(operation)
        for vary in variations(operation, good):
            if not good:
                scene.tidy()
                good = scene.good_request(operation)
            request = vary(good)
            try:
                with closing(send(server, operation, request, webhook)) as response:
                    check(server, operation, response)
            except BaseException as error:
                error.add_note(f"{operation.label} with {request!a:.2000}")
                raise
            statuses[operation.label][response.status_code] += 1
            if response.is_success and operation.method != "get":
                good = None
        scene.tidy()
        print(operation.label, dict(statuses[operation.label]))

    total = sum(statuses.values(), Counter())
    print(f"{len(statuses)} operations, {total.total()} requests, by status: {dict(sorted(total.items()))}")
    assert [label for label, counts in statuses.items() if min(counts) >= 300] == []
    assert server.reporting()
    server.restart()
    assert server.client.node()["damaged_files"] == []

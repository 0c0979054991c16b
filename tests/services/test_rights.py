"""The table of rights, row by row, and that nothing gets round it."""

import asyncio
import inspect
import os
import re
from dataclasses import replace
from unittest.mock import Mock

import httpx
import pytest

from hostengine.api.app import ROUTES, create_app
from hostengine.core.errors import Code, Refusal
from hostengine.services import Connection, Services, TokenCheck, callers, service
from hostengine.services.rights import RIGHTS, is_allowed
from hostengine.services.service import Service
from tests.services.site import REMOTE, USER, dcgm, loopback, refused, rest

SERVICES = Services(Mock(), Mock())
OPERATIONS = {
    name: method
    for each in Services.__annotations__
    for name, method in inspect.getmembers(getattr(SERVICES, each), callable)
    if not name.startswith("_")
}
READS = {name for name in OPERATIONS if name.startswith(("get_", "list_", "stream_", "wait_"))} - {
    "get_process",
    "get_maintenance",
}
GROUPS = {"create_group", "delete_group", "add_to_group", "remove_from_group"}
WATCHES = {"create_field_group", "delete_field_group", "create_watch", "delete_watch", "watch_fields", "unwatch_fields"}
JOBS = {"start_job", "stop_job", "delete_job", "watch_processes", "unwatch_processes"}
WATCHES |= {"create_dcgm_field_group", "set_health_watch"}
RESERVATIONS = {"reserve", "end_reservation"}
TRUSTED = {"detach_driver", "attach_driver", "inject", "set_policy", "delete_policy", "set_config", "enforce_config"}
TRUSTED |= {
    "amend_policy",
    "pause_profiling",
    "resume_profiling",
    "stop_diagnostics",
    "start_diagnostic",
    "stop_diagnostic",
}
LOOPBACK_DCGM = READS | GROUPS | WATCHES | JOBS | {"delete_jobs"}
WITHOUT_ROUTE = {  # Only DCGM's protocol asks for these.
    "amend_policy",
    "create_dcgm_field_group",
    "get_engine_cpu",
    "get_engine_memory",
    "get_first_readings",
    "get_latest",
    "get_peer_access",
    "get_sampling",
    "list_ended_tests",
    "list_topologies",
    "list_values",
    "set_debug_log",
    "stop_diagnostics",
    "stream_violations",
    "unwatch_fields",
    "wait_for_diagnostic",
    "watch_fields",
}

ROWS = {
    "the token's holder": (rest(TokenCheck.RIGHT, address=REMOTE), set(OPERATIONS)),
    "root on the socket": (rest(uid=0), set(OPERATIONS)),
    "root on the socket, DCGM": (dcgm(uid=0), set(OPERATIONS)),
    "another user": (rest(uid=USER), READS | GROUPS | JOBS | RESERVATIONS),
    "another user, DCGM": (dcgm(uid=USER), READS | GROUPS | JOBS | RESERVATIONS | WATCHES),
    "root with a wrong token": (rest(TokenCheck.WRONG, uid=0), READS),
    "remote": (rest(address=REMOTE), READS),
    "loopback": (rest(address="127.0.0.1"), READS),
    "remote, DCGM": (dcgm(address=REMOTE, persists=True), READS | GROUPS | WATCHES),
    "loopback, DCGM": (loopback(), LOOPBACK_DCGM),
    "mapped loopback, DCGM": (dcgm(address="::ffff:127.0.0.2"), LOOPBACK_DCGM),
    "a trusted network, DCGM": (replace(dcgm(address=REMOTE), is_trusted=True), LOOPBACK_DCGM | TRUSTED),
}

BODIES = {
    "add_to_group": {"entities": [0]},
    "begin_maintenance": {"mark": 2**40},
    "create_field_group": {"name": "a", "fields": [150]},
    "create_group": {"name": "a"},
    "create_watch": {"group": 0, "interval_s": 1, "max_age_s": 1},
    "finish_maintenance": {"exit_code": 0},
    "inject": {"value": 1},
    "select": {"count": 1},
    "set_health_watch": {"systems": []},
    "set_policy": {"conditions": {}},
    "start_job": {"id": "a"},
    "start_lease": {"node": 0, "gpus_per_node": []},
    "take_lease": {"coordinator": "a"},
}


@pytest.mark.parametrize(("caller", "expected"), ROWS.values(), ids=ROWS)
def test_each_caller_may_do_what_its_row_says_and_is_refused_the_rest(caller, expected):
    assert {name for name in OPERATIONS if is_allowed(caller, name)} == expected
    for name in OPERATIONS.keys() - expected:
        with refused(Code.UNAUTHORIZED, name):
            asyncio.run(OPERATIONS[name](caller))


def test_the_engines_user_is_an_admin_unless_the_kernel_gives_its_uid_to_strangers_too(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 500)
    assert [rest(uid=uid).is_admin for uid in (0, 500, 501)] == [True, True, False]
    monkeypatch.setattr(os, "geteuid", lambda: callers.OVERFLOW_UID)
    assert not rest(uid=callers.OVERFLOW_UID).is_admin


def test_an_operation_with_no_row_is_refused_even_to_an_admin():
    class Forgetful(Service):
        async def wipe(self, caller):
            raise AssertionError

    with refused(Code.NO_PERMISSION, "wipe is not in the table"):
        asyncio.run(Forgetful(Mock(), Mock(), Mock()).wipe(rest(TokenCheck.RIGHT)))


def test_the_routes_the_operations_and_the_table_agree():
    assert sorted(route.name for route in ROUTES) == sorted(OPERATIONS.keys() - WITHOUT_ROUTE)
    assert {name for name in RIGHTS if not name.startswith(("keep_", "see_"))} == set(OPERATIONS)
    assert [route.name for route in ROUTES if RIGHTS[route.name].is_change == (route.method == "GET")] == []


async def ask(app, route, **options):
    path = re.sub(r"\{.*?\}", "0", route.path)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), trust_env=False) as client:
        return await client.request(route.method, f"http://localhost{path}", params={"entities": "0"}, **options)


def test_each_route_reaches_its_own_row_before_anything_else(monkeypatch):
    def authorize(caller, operation):
        raise Refusal(Code.CONFLICT, operation)

    async def scenario():
        app = create_app(Services(Mock(), Mock()), "token")
        for route in ROUTES:
            answer = await ask(app, route, json=BODIES.get(route.name, {}), headers={"Authorization": "Bearer token"})
            assert answer.json() == {"code": "conflict", "message": route.name}

    monkeypatch.setattr(service, "authorize", authorize)
    asyncio.run(scenario())


def test_a_failure_is_a_500_that_tells_nothing_of_its_cause(monkeypatch):
    async def scenario():
        transport = httpx.ASGITransport(create_app(Services(Mock(), Mock()), "token"))
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            return await client.get("http://localhost/v1/gpus")

    monkeypatch.setattr(service, "authorize", Mock(side_effect=KeyError("secret")))
    answer = asyncio.run(scenario())
    assert answer.status_code == 500
    assert answer.json() == {"code": "internal", "message": "the engine failed: see its log"}


def test_a_refused_callers_body_is_never_read():
    async def body():
        raise AssertionError
        yield

    async def scenario():
        app = create_app(Services(Mock(), Mock()), "token")
        unknown = [Mock(method="POST", path="/v1/nothing"), Mock(method="PUT", path="/v1/groups")]
        for route in [*(route for route in ROUTES if route.name not in READS), *unknown]:
            assert (await ask(app, route, content=body())).status_code == 401

    asyncio.run(scenario())


async def test_a_trusted_dcgm_client_owns_what_it_keeps_and_nothing_of_an_admins(site):
    trusted = replace(dcgm(address=REMOTE, persists=True), is_trusted=True)
    groups = site.services.groups
    own = await site.group(trusted, "0")
    assert "expires" in await groups.get_group(trusted, own)
    await groups.delete_group(replace(trusted, connection=Connection()), own)
    with refused(Code.UNAUTHORIZED, "not yours"):
        await groups.delete_group(trusted, await site.group(site.admin, "0"))
    assert not is_allowed(trusted, "see_secrets")
    assert not is_allowed(trusted, "see_all_processes")

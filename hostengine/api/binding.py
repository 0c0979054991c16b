"""Calls a route's function with the values of a request, and makes a response of what it returns.

FastAPI would do this too, for 11 MiB. Here a type gets its validator at its first use.
"""

import json
from collections.abc import Mapping
from typing import Any, get_args, get_origin
from urllib.parse import parse_qs

from pydantic import ValidationError
from starlette.types import Receive, Scope

from hostengine.api.responses import Response
from hostengine.api.routing import Parameter, Route
from hostengine.api.scope import CALLER
from hostengine.core.errors import Code, Refusal
from hostengine.services import Services
from hostengine.services.inputs import adapter, invalid


async def respond(route: Route, scope: Scope, receive: Receive, services: Services) -> Response:
    types = route.function.__annotations__
    response = Response(status=route.status_code)
    supplied = {"services": services, "caller": scope[CALLER], "response": response}
    arguments = {name: value for name, value in supplied.items() if name in types}
    arguments |= _arguments(route, await _given(route, scope, receive))
    answer = await route.function(**arguments)
    if isinstance(answer, Response):
        return answer
    if types["return"] is not None:
        answer_adapter = adapter(types["return"])
        response.body = answer_adapter.dump_json(answer_adapter.validate_python(answer))
    return response


def _arguments(route: Route, given: Mapping[str, object]) -> dict[str, object]:
    arguments = {}
    problems: list[Mapping[str, Any]] = []
    for parameter in route.parameters:
        if parameter.name not in given:
            if parameter.is_required:
                problems.append({"type": "missing", "loc": [parameter.key], "msg": "Field required"})
            continue
        try:
            arguments[parameter.name] = _validated(parameter, given[parameter.name])
        except ValidationError as error:
            place = [] if parameter.source == "body" else [parameter.key]
            problems += [{**each, "loc": [*place, *each["loc"]] or ["body"]} for each in error.errors()]
    if problems:
        raise invalid(problems)
    return arguments


async def _given(route: Route, scope: Scope, receive: Receive) -> dict[str, object]:
    """What the request has for each parameter, by its name."""
    given: dict[str, object] = {**route.path_values(scope["path"])}
    query = parse_qs(scope["query_string"].decode("latin-1"), keep_blank_values=True)
    for parameter in route.parameters:
        match parameter.source:
            case "query" if values := query.get(parameter.key):
                given[parameter.name] = values if _is_list(parameter.type) else values[-1]
            case "header" if values := _header_values(scope, parameter.key):
                given[parameter.name] = values[0]
            case "body" if body := (await receive())["body"]:  # The guard has read it whole.
                given[parameter.name] = _parsed(body)
    return given


def _header_values(scope: Scope, key: str) -> list[str]:
    return [value.decode("latin-1") for name, value in scope["headers"] if name == key.encode()]


def _validated(parameter: Parameter, given: object) -> object:
    if parameter.source != "body" and isinstance(given, str):
        return adapter(parameter.type).validate_strings(given)
    return adapter(parameter.type).validate_python(given, from_attributes=True)


def _is_list(kind: object) -> bool:
    return get_origin(kind) is list or any(map(_is_list, get_args(kind)))


def _parsed(body: bytes) -> object:
    """Whatever its Content-Type: `curl -d` calls JSON a form. It is the token that keeps web pages out."""
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        raise Refusal(Code.INVALID, f"the body is not JSON: {error.msg} at character {error.pos}") from None
    except (ValueError, RecursionError):
        raise Refusal(Code.INVALID, "the body is not JSON") from None

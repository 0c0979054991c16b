"""Has FastAPI write the OpenAPI document. The engine runs this as a child, and so never loads FastAPI itself."""

import inspect
import json
import sys
import warnings
from typing import Annotated, Any, get_args

import fastapi
from fastapi.security import HTTPBearer

from dcgmi_py import __version__, types
from hostengine.api import sse
from hostengine.api.app import ROUTES
from hostengine.api.errors import CODES
from hostengine.api.routing import Parameter, Query, Route

SOURCES = {"path": fastapi.Path, "query": fastapi.Query, "header": fastapi.Header}


def document(title: str = "hostengine") -> dict[str, Any]:
    app = fastapi.FastAPI(
        title=title,
        version=__version__,
        description="Reads are open. Every change needs the bearer token from the engine's state folder.",
        responses={"default": {"model": types.Error, "description": "A refusal"}},
    )
    for route in ROUTES:
        app.add_api_route(route.path, _stand_in(route), **_options(route))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The 'alias' attribute")  # FastAPI's own, on a model that is built late.
        found = app.openapi()
    for route in ROUTES:
        if route.event_model:  # FastAPI also lists the model as a JSON answer, which a stream never gives.
            found["paths"][route.path]["get"]["responses"]["200"]["content"].pop("application/json", None)
    # The client's type stays `str`, since it also talks to later releases.
    codes = {"enum": CODES, "description": "A later release may add codes."}
    found["components"]["schemas"]["Error"]["properties"]["code"] |= codes
    return found


def _options(route: Route) -> dict[str, Any]:
    options: dict[str, Any] = {
        "methods": [route.method],
        "name": route.name,
        "description": inspect.getdoc(route.function),
        "tags": [route.tag],
        "status_code": route.status_code,
        "generate_unique_id_function": lambda _: route.name,
    }
    if route.needs_token:
        options["dependencies"] = [fastapi.Depends(HTTPBearer(auto_error=False))]
    if route.event_model:
        content = {sse.MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{route.event_model.__name__}"}}}
        options["response_class"] = fastapi.responses.StreamingResponse
        options["responses"] = {200: {"model": route.event_model, "content": content}}
    return options


def _stand_in(route: Route) -> Any:
    """A function whose signature says the same in FastAPI's terms."""

    def function() -> None: ...

    parameters = [_translated(parameter) for parameter in route.parameters]
    answer = fastapi.Response if route.event_model else route.response_model or route.function.__annotations__["return"]
    vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=answer)
    return function


def _translated(parameter: Parameter) -> inspect.Parameter:
    annotation = parameter.type
    if parameter.source != "body":  # FastAPI knows that by its model.
        description = next((each.description for each in get_args(annotation) if isinstance(each, Query)), None)
        annotation = Annotated[annotation, SOURCES[parameter.source](description=description)]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(parameter.name, kind, default=parameter.default, annotation=annotation)


if __name__ == "__main__":
    json.dump(document(*sys.argv[1:]), sys.stdout, separators=(",", ":"))

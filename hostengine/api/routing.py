"""How a route is declared. `binding.py` serves it and `openapi.py` documents it, both from its function's signature."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from hostengine.api.responses import Response
from hostengine.services import Caller, Services

Function = TypeVar("Function", bound=Callable[..., Awaitable[Any]])
Source = Literal["path", "query", "header", "body"]

SUPPLIED = (Services, Caller, Response)  # A parameter of such a type is not the client's to give.


class Query(NamedTuple):
    """Describes a parameter, in its `Annotated`."""

    description: str


class Header:
    """In a parameter's `Annotated`, it takes the value from the header of that name."""


class Parameter(NamedTuple):
    name: str
    source: Source
    type: Any
    default: Any

    @property
    def key(self) -> str:
        """Its name in a request."""
        return self.name.replace("_", "-") if self.source == "header" else self.name

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass
class Route:
    function: Callable[..., Awaitable[Any]]
    method: str
    path: str
    tag: str | None
    status_code: int = 200
    needs_token: bool = False  # Only for the OpenAPI document. The services' table of rights decides.
    response_model: Any = None  # The type of the JSON, where the function makes its own response.
    event_model: type | None = None  # The type of each event's data, for a stream.

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """A `{name}` stands for one segment of the path, and a `{name:path}` for any number."""
        text = re.sub(r"{(\w+):path}", r"(?P<\1>.*)", self.path.replace(".", r"\."))
        return re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", text))

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Those that the client gives."""
        declared = inspect.signature(self.function).parameters.values()
        return [
            Parameter(each.name, self._source_of(each), each.annotation, each.default)
            for each in declared
            if each.annotation not in SUPPLIED
        ]

    def path_values(self, path: str) -> dict[str, str]:
        found = self.pattern.fullmatch(path)
        return found.groupdict() if found else {}

    def _source_of(self, parameter: inspect.Parameter) -> Source:
        if parameter.name in self.pattern.groupindex:
            return "path"
        if parameter.name == "body":
            return "body"
        return "header" if Header in get_args(parameter.annotation) else "query"


class Router:
    def __init__(self, prefix: str = "", tag: str | None = None) -> None:
        self.routes: list[Route] = []
        self._prefix = prefix
        self._tag = tag

    def add(self, method: str, path: str, **options: Any) -> Callable[[Function], Function]:
        """The options are attributes of `Route`."""

        def register(function: Function) -> Function:
            self.routes.append(Route(function, method, self._prefix + path, self._tag, **options))
            return function

        return register

    def get(self, path: str, **options: Any) -> Callable[[Function], Function]:
        return self.add("GET", path, **options)

    def post(self, path: str, **options: Any) -> Callable[[Function], Function]:
        return self.add("POST", path, **options)

    def put(self, path: str, **options: Any) -> Callable[[Function], Function]:
        return self.add("PUT", path, **options)

    def delete(self, path: str, **options: Any) -> Callable[[Function], Function]:
        return self.add("DELETE", path, **options)


class RouteFiles:
    """The routes of files in this package. A file is loaded once a search has got that far."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __iter__(self) -> Iterator[Route]:
        for name in self._names:
            yield from import_module(f"hostengine.api.{name}").router.routes


def find_route(routes: Iterable[Route], method: str, path: str) -> Route | None:
    return next((route for route in routes if route.method == method and route.pattern.fullmatch(path)), None)


def split_list(values: list[str] | None) -> list[str]:
    """A list in a query may repeat the parameter, or use commas."""
    return [part for value in values or () for part in value.split(",")]

"""Puts the routes together."""

from collections.abc import Sequence
from itertools import chain

from starlette.types import ASGIApp, Receive, Scope, Send

from hostengine.api import errors, page
from hostengine.api.binding import respond
from hostengine.api.document import document_router
from hostengine.api.guard import Guard
from hostengine.api.responses import Response
from hostengine.api.routing import Route, RouteFiles, find_route
from hostengine.api.turns import TakeTurns
from hostengine.services import Services

ROUTES = RouteFiles(
    "node",
    "maintenances",
    "groups",
    "watches",
    "samples",
    "events",
    "health",
    "policy",
    "config",
    "topology",
    "profiling",
    "jobs",
    "diagnostics",
    "devices",
    "repairs",
    "reservations",
    "usage",
    "recordings",
)


def create_app(services: Services, token: str, simulated: bool = False) -> ASGIApp:
    title = "hostengine (simulated)" if simulated else "hostengine"
    files = [*page.router.routes, *document_router(title).routes]  # They are no operations, and are open to all.
    return Guard(TakeTurns(Dispatcher(files, services), services), token, ROUTES)


class Dispatcher:
    def __init__(self, files: Sequence[Route], services: Services) -> None:
        self._files = files
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(scope, receive)
        except errors.NoRoute as error:
            response = errors.no_route_response(error.status, scope["method"], scope["path"])
        except Exception as error:
            response = errors.response_to(error)
        await response(scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        path = scope["path"]
        route = find_route(chain(self._files, ROUTES), scope["method"], path)
        if not route:
            has_other_methods = any(each.pattern.fullmatch(path) for each in chain(self._files, ROUTES))
            raise errors.NoRoute(405 if has_other_methods else 404)
        return await respond(route, scope, receive, self._services)

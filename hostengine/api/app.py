"""Puts the routes together."""

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from dcgmi_py import __version__, types
from hostengine.api import (
    config,
    devices,
    diagnostics,
    errors,
    events,
    groups,
    health,
    jobs,
    maintenances,
    node,
    page,
    policy,
    profiling,
    recordings,
    repairs,
    reservations,
    samples,
    sse,
    topology,
    usage,
    watches,
)
from hostengine.api.guard import Guard
from hostengine.api.turns import TakeTurns
from hostengine.services import Services

ROUTERS = (
    node.router,
    maintenances.router,
    groups.router,
    watches.router,
    samples.router,
    events.router,
    health.router,
    policy.router,
    config.router,
    topology.router,
    profiling.router,
    jobs.router,
    diagnostics.router,
    devices.router,
    repairs.router,
    reservations.router,
    usage.router,
    recordings.router,
)
ROUTES = [route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute)]


def create_app(services: Services, token: str, simulated: bool = False) -> ASGIApp:
    app = FastAPI(
        title="hostengine (simulated)" if simulated else "hostengine",
        version=__version__,
        description="Reads are open. Every change needs the bearer token from the engine's state folder.",
        docs_url=None,  # Those pages load scripts from another site.
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": types.Error, "description": "A refusal"}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.services = services
    app.openapi = lambda: errors.with_codes(sse.correct(FastAPI.openapi(app)))  # type: ignore[method-assign]
    for router in ROUTERS:
        app.include_router(router)
    app.include_router(page.router)  # Files, and no operations: like the OpenAPI document, they are open to all.
    errors.add_handlers(app)
    return Guard(TakeTurns(app, services), token, ROUTES)

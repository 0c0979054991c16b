"""Has each request, and each piece of a long answer, wait for its caller's turn."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hostengine.api.guard import is_change
from hostengine.api.scope import CALLER
from hostengine.services import Services


class TakeTurns:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = scope[CALLER]

        async def send_in_turn(message: Message) -> None:
            await send(message)
            if message.get("more_body"):
                await self._services.take_turn(caller)

        if await self._services.take_turn(caller, is_change(scope)):
            await self._app(scope, receive, send_in_turn)

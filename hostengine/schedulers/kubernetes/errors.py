"""What becomes of an answer that has an unexpected shape."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from hostengine.schedulers.scheduler import SchedulerError

P = ParamSpec("P")
T = TypeVar("T")


def checks_answers(method: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(method)
    async def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await method(*arguments, **keywords)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise SchedulerError(f"the API server's answer is not as expected ({type(error).__name__})") from error

    return checked

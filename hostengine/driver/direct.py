"""Calls the library that pynvml has loaded, where pynvml's own wrapper is wrong or slow."""

from collections.abc import Callable

import pynvml


def find_function(name: str) -> Callable[..., int]:
    """The C function, which returns a status. If the library lacks it, that status says so."""
    try:
        function: Callable[..., int] = pynvml._nvmlGetFunctionPointer(name)
    except pynvml.NVMLError as error:
        status: int = error.value
        return lambda *arguments: status
    return function


def call_directly(name: str, *arguments: object) -> None:
    """Raises pynvml's errors."""
    if status := find_function(name)(*arguments):
        raise pynvml.NVMLError(status)

"""From the signatures and docstrings of `dcgmi_py.Client`."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from dcgmi_py import Client
from tools.reference.markdown import code, prose, table

INTRODUCTION = """\
# Python client reference

[REST API and Python client](../api.md#python-client) has an example, the errors and how to follow events. Answers are
dicts, whose keys the [API reference](api.md#types) lists under the names that stand here."""


def blocks() -> Iterator[str]:
    yield INTRODUCTION
    yield f"## Client\n\n{code(_call('Client', Client.__init__))}"
    yield prose(inspect.getdoc(Client))
    yield "## Methods"
    yield table(["Method", "Returns", "What it does"], (_row(name, member) for name, member in members().items()))


def members() -> dict[str, Any]:
    """In the order of the source, which keeps a subject's methods together."""
    return {name: member for name, member in vars(Client).items() if not name.startswith("_")}


def _row(name: str, member: Any) -> list[str]:
    is_property = isinstance(member, property)
    function = member.fget if is_property else member
    returns = _without_module(function.__annotations__["return"])
    return [code(name if is_property else _call(name, function)), code(returns), prose(inspect.getdoc(member))]


def _call(name: str, function: Callable[..., object]) -> str:
    _, *parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def _without_module(annotation: str) -> str:
    return re.sub(r"\btypes\.", "", annotation)

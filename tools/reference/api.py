"""From the OpenAPI document. Only what it says is used, and not the titles or the order that libraries give it."""

import json
from collections.abc import Iterator
from typing import Any

from hostengine.api import openapi
from tools.reference.markdown import code, link, prose, table

INTRODUCTION = """\
# API reference

[REST API and Python client](../api.md) has the errors, the streams and the events. Parameters go into the query and
bodies are JSON. A `?` marks what may be absent, and `[type]` is a list. Any route may answer with an
[Error](#error)."""

Schema = dict[str, Any]

# The keys of the lower and the upper bound, and what they count.
RANGES = (
    ("minimum", "maximum", ""),
    ("minLength", "maxLength", " characters"),
    ("minItems", "maxItems", " items"),
    ("minProperties", "maxProperties", " keys"),
)
RULES = {"exclusiveMinimum": "Over {}.", "exclusiveMaximum": "Under {}.", "pattern": "Matches `{}`."}


def blocks() -> Iterator[str]:
    document = openapi.document()
    sections = dict[str, list[list[str]]]()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            sections.setdefault(operation["tags"][0].capitalize(), []).append(_route(method, path, operation))
    yield INTRODUCTION
    links = [link(title, f"Routes: {title}") for title in sections]
    yield " · ".join([*links, link("Types", "Types")])
    for title, rows in sections.items():
        yield f"## Routes: {title}"
        yield table(["Route", "Token", "Takes", "Answers"], rows)
    yield "## Types"
    yield from _types(document["components"]["schemas"])


def _route(method: str, path: str, operation: Schema) -> list[str]:
    name = "<br>".join(filter(None, [f"**`{method.upper()} {path}`**", prose(operation.get("description"))]))
    takes = [_parameter(each) for each in operation.get("parameters", ()) if each["in"] != "path"]
    if body := operation.get("requestBody"):
        takes.append(f"body{'' if body.get('required') else '?'}: {_content(body)}")
    answers = [f"{status} {_content(each)}".strip() for status, each in operation["responses"].items() if status < "3"]
    return [name, "needed" if operation.get("security") else "no", "<br>".join(takes), "<br>".join(answers)]


def _parameter(parameter: Schema) -> str:
    schema = parameter["schema"]
    name = _name(parameter["name"], parameter.get("required", False))
    place = "" if parameter["in"] == "query" else f"{parameter['in']} "
    return ". ".join(filter(None, [f"{place}{name}: {_type(schema, with_null=False)}", _notes(schema)]))


def _content(message: Schema) -> str:
    return " or ".join(
        f"stream of {_type(each['schema'])}" if media == "text/event-stream" else _type(each["schema"], with_null=False)
        for media, each in message.get("content", {}).items()
    )


def _types(schemas: dict[str, Schema]) -> Iterator[str]:
    """FastAPI may give a type twice, as NAME-Input and NAME-Output. That shows only if the two differ."""
    forms: dict[str, dict[str, str]] = {}
    for key, schema in sorted(schemas.items()):
        name, _, direction = key.partition("-")
        parts = [prose(schema.get("description")), table(["Key", "Type", "Notes"], _keys(schema)) or _type(schema)]
        forms.setdefault(name, {})["\n\n".join(filter(None, parts))] = direction
    for name, texts in forms.items():
        yield f"### {name}"
        yield from (f"{direction}:\n\n{text}" if len(texts) > 1 else text for text, direction in texts.items())


def _keys(schema: Schema) -> Iterator[list[str]]:
    for key, each in schema.get("properties", {}).items():
        yield [_name(key, key in schema.get("required", ())), _type(each), _notes(each)]


def _name(name: str, is_required: bool) -> str:
    return code(name) + ("" if is_required else "?")


def _type(schema: Schema, with_null: bool = True) -> str:
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2].partition("-")[0]
        return link(name, name)
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        names = {_type(option) for option in options}
        ordered = sorted(names - {"null"})
        if with_null and "null" in names:
            ordered.append("null")
        return " or ".join(ordered)
    if values := schema.get("enum"):
        return " or ".join(code(json.dumps(value)) for value in values)
    if "const" in schema:
        return code(json.dumps(schema["const"]))
    if schema.get("type") == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})]
        return f"\\[{', '.join(map(_type, items))}\\]"
    values = schema.get("additionalProperties")
    if isinstance(values, dict) and values:
        return f"{{name: {_type(values)}}}"
    return str(schema.get("type", "any"))


def _notes(schema: Schema) -> str:
    facts = {key: value for part in (*schema.get("anyOf", ()), schema) for key, value in part.items()}
    notes = [_range(facts.get(low), facts.get(high), unit) for low, high, unit in RANGES]
    notes += [text.format(_value(facts[key])) for key, text in RULES.items() if key in facts]
    default = None if facts.get("default") in (None, [], {}, "") else f"Default `{_value(facts['default'])}`."
    return prose(schema.get("description"), *notes, default)


def _range(low: float | None, high: float | None, unit: str) -> str | None:
    if low is None:
        return None if high is None else f"At most {_value(high)}{unit}."
    if high is None:
        return f"At least {_value(low)}{unit}."
    return f"{_value(low)}{unit}." if low == high else f"{_value(low)} to {_value(high)}{unit}."


def _value(value: object) -> str:
    """Some releases of pydantic give the bound 300 as 300.0."""
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")

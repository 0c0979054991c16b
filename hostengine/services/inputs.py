"""The shapes and ranges of what operations take. Front ends use the same types to parse and to document requests."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from hostengine.core import limits
from hostengine.core.errors import Code, Refusal, quoted

SHOWN_PROBLEMS = 3

_ID_OR_NAME = core_schema.union_schema(
    [core_schema.int_schema(strict=True), core_schema.str_schema(strict=True)],
    custom_error_type="id_or_name",
    custom_error_message="Input should be an id or a name",
)
Name = Annotated[int | str, GetPydanticSchema(lambda *_: _ID_OR_NAME)]
Names = Annotated[list[Name], Field(max_length=limits.LIST_LENGTH)]
SomeNames = Annotated[Names, Field(min_length=1)]
Interval = Annotated[float, Field(ge=limits.MIN_INTERVAL_S, le=limits.MAX_INTERVAL_S, allow_inf_nan=False)]


class Input(BaseModel):
    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        # Only with a length to check does pydantic refuse half a surrogate pair, which cannot be served or stored.
        str_max_length=limits.BODY_BYTES,
        defer_build=True,
    )

    @classmethod
    def of(cls, **values: object) -> Self:
        """As the constructor, but a bad value raises a Refusal."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise invalid(error.errors()) from None


def require_valid(name: str, value: object, kind: Any) -> None:
    """For an argument that is not part of an `Input`. `kind` is its annotated type."""
    try:
        adapter(kind).validate_python(value)
    except ValidationError as error:
        raise invalid([{**problem, "loc": (name, *problem["loc"])} for problem in error.errors()]) from None


def invalid(problems: Sequence[Mapping[str, Any]]) -> Refusal:
    """From the problems that pydantic has found."""
    texts = []
    for problem in problems[:SHOWN_PROBLEMS]:
        place = ".".join(quoted(part).strip("'") for part in problem["loc"])
        text = f"{place}: {problem['msg']}"
        if problem["type"] not in ("missing", "extra_forbidden"):
            text += f" (got {quoted(problem['input'])})"
        texts.append(text)
    return Refusal(Code.INVALID, "; ".join(texts))


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)

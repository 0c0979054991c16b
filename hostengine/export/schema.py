"""Checks a YAML document against a pydantic model, and words the first error with its line."""

from collections.abc import Collection
from typing import Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from dcgmi_py.yaml_file import MalformedFile, Value
from hostengine.core.errors import quoted
from hostengine.export.documents import unknown_key

# What each of pydantic's types of error says of the key.
PROBLEMS = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "dict_type": "must be keys with their values",
    "extra_forbidden": "is not a known key",
    "finite_number": "must be a number",
    "float_parsing": "must be a number, with a point for a fraction and without a unit",
    "float_type": "must be a number",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "less_than_equal": "must be at most {le}",
    "list_type": "must be a list",
    "literal_error": "must be {expected}",
    "missing": "is missing",
    "model_type": "must be keys with their values",
    "string_type": "must be a single value",
    "too_long": "can have {max_length} entries at most",
    "too_short": "cannot be empty",
}


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        self.key = key
        self.known = known


class EmptyValueError(ValueError):
    def __init__(self, key: str) -> None:
        self.key = key


class YamlSection(BaseModel):
    """An unknown key is refused. As in the Go programs whose files these are, a key with no value has its default."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    allows_empty_values: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if given == "":
            return {}
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:  # extra="forbid" would not say which keys are known.
                raise UnknownKeyError(key, cls.model_fields)
        for key, value in given.items():
            if value == "" and not cls.allows_empty_values:
                raise EmptyValueError(key)
        return {key: value for key, value in given.items() if value != ""}


def one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"{quoted(name)} is not known: it must be one of {', '.join(names)}")
        return name

    return AfterValidator(check)


Model = TypeVar("Model", bound=YamlSection)


def validate(model: type[Model], document: Value) -> Model:
    """Raises MalformedFile. pydantic's own text is not shown, since it quotes the value, which may be a secret."""
    try:
        return model.model_validate(document.to_python())
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    value = document
    for step in first["loc"]:
        if not value.has_shape("sequence" if isinstance(step, int) else "mapping"):
            break  # A validator has made a list of a single value, or this is the name of a type in a union.
        value = value.entries()[step] if isinstance(step, int) else value.get(step)
        if not value:
            break
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        raise unknown_key(value, cause.key, cause.known)
    if isinstance(cause, EmptyValueError):
        raise value.get(cause.key).malformed("has no value: give it one, or leave it out")
    if cause:
        raise MalformedFile(f"{value.place}: {value.name}: {cause}")
    if first["type"] == "too_short" and first["ctx"]["min_length"] > 1:
        raise value.malformed(f"needs {first['ctx']['min_length']} entries")
    if first["type"] in PROBLEMS:
        raise value.malformed(PROBLEMS[first["type"]].format(**first.get("ctx", {})))
    raise value.malformed(f"cannot be used: {first['msg']}")

"""The shape of the configuration file, but for its `flags`. The keys of groups, watches and policies are the API's."""

import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WithJsonSchema, create_model

import hostengine.collectors  # noqa: F401  # They declare their fields and rules, and what can be expected.
from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.errors import Refusal, quoted
from hostengine.core.fields import find_field
from hostengine.core.host import parse_bus_id
from hostengine.core.names import kind_named, parse_uuid
from hostengine.export.schema import YamlSection
from hostengine.modules.config.entries import OnDrift, words_of
from hostengine.modules.health import documents, ignored
from hostengine.modules.repair.settings import MOST_REPAIRS, RepairSettings
from hostengine.rules import RULES, all_systems
from hostengine.rules.expectable import AT_LEAST, EXPECTABLE
from hostengine.services.config import Clocks
from hostengine.services.declarations import ALL

ENTRIES = 128  # In each of the file's lists.
MOST_ENTITIES = 100_000
YEAR_S = 365 * 86_400

_SCALAR = {"type": ["string", "number"]}


class Section(YamlSection):
    """A key with no value is refused. It may be a template's empty variable, and must not switch a check off."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    allows_empty_values = False


def _checked(check: Callable[[str], object]) -> AfterValidator:
    def run(text: str) -> str:
        try:
            check(text)
        except Refusal as refusal:
            raise ValueError(str(refusal)) from None
        return text

    return AfterValidator(run)


def _check_text(text: str) -> None:
    if not text.strip() or len(text) > limits.NAME_LENGTH:
        raise ValueError(f"it must have 1 to {limits.NAME_LENGTH} characters")
    for character in text:
        if not character.isprintable():
            raise ValueError(f"it has the character U+{ord(character):04X}, which cannot be printed")


def _check_system(system: str) -> None:
    if system not in (ALL, *all_systems()):
        raise ValueError(f"{quoted(system)} is not a system: give all, or some of {', '.join(all_systems())}")


def _check_card(name: str) -> None:
    if name.upper().startswith("MIG-"):
        raise ValueError("a MIG instance has no settings of its own: name its GPU")
    if name != ALL and not parse_bus_id(name) and not parse_uuid(name):
        advice = "An id or an index can change at a boot, and a model goes under `model`"
        raise ValueError(f"{quoted(name)} is not {ALL}, a bus id or a UUID. {advice}")


def _check_model(model: str) -> None:
    if not words_of(model) or re.search(r"[*?,|]", model):
        raise ValueError("give words of one model's name, such as A100 or RTX 4090, and no pattern or list")


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


Text = Annotated[str, _checked(_check_text), WithJsonSchema(_SCALAR)]
_SOME = Field(min_length=1, max_length=limits.LIST_LENGTH)
Texts = Annotated[
    list[Text],
    _SOME,
    BeforeValidator(_as_list),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR, "minItems": 1}]}),
]
Cards = Annotated[
    list[Annotated[Text, _checked(_check_card)]],
    _SOME,
    BeforeValidator(_as_list),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]}),
]
Entities = Annotated[list[Annotated[Text, _checked(kind_named)]], _SOME]
Amount = Annotated[float, Field(ge=0)]
Limit = Annotated[float, Field(gt=0)]  # At 0 most rules would fail every node.


class Ignore(Section):
    """A rule whose incidents count nowhere: on the entities that are named, or else on all."""

    rule: Annotated[Text, _checked(ignored.parse_rule)]
    entities: Entities | None = None


class Group(Section):
    """It takes its members again at each attach."""

    name: Text
    entities: Entities


class OnGroup(Section):
    group: Text = ALL


class Watch(OnGroup):
    """Fields whose history is kept."""

    fields: Annotated[list[Annotated[Text, _checked(find_field)]], _SOME]
    interval_s: Annotated[float, Field(ge=limits.MIN_INTERVAL_S, le=limits.MAX_INTERVAL_S)]
    max_age_s: Annotated[float, Field(ge=0, le=limits.MAX_AGE_S)]


class HealthWatch(OnGroup):
    """It gives the group a verdict of its own."""

    systems: Annotated[list[Annotated[Text, _checked(_check_system)]], _SOME] = [ALL]  # noqa: RUF012
    interval_s: Annotated[float, Field(ge=documents.MIN_INTERVAL_S, le=documents.MAX_INTERVAL_S)] = 5


class Policy(OnGroup):
    """Conditions, and what is done when one is violated."""

    conditions: types.Conditions
    actions: list[types.Action] = []  # noqa: RUF012  # pydantic copies defaults.
    clear_after_s: float = 5


class GpuSettings(Section):
    """They are made at each boot, attach, reset and reload. For each setting the most specific entry wins."""

    gpus: Cards | None = None
    model: Annotated[Text, _checked(_check_model)] | None = None
    persistence_mode: bool | None = None
    ecc_mode: bool | None = None
    power_limit_w: Limit | None = None
    application_clocks_mhz: Clocks | None = None
    compute_mode: Literal["default", "prohibited", "exclusive_process"] | None = None
    locked_clocks_mhz: Clocks | None = None
    on_drift: OnDrift | None = None
    required: bool | None = None


class Repair(Section):
    """How a sick node is repaired. The flag `repair` says how far that may go."""

    evict_after_s: Annotated[float, Field(ge=0, le=YEAR_S)] | None = RepairSettings.evict_after_s
    isolate_gpus: bool = RepairSettings.isolate_gpus
    repair_warnings: bool = RepairSettings.repair_warnings
    diagnostic_level: Annotated[int, Field(ge=1, le=4)] = RepairSettings.diagnostic_level
    max_repairs: Annotated[int, Field(ge=0, le=MOST_REPAIRS)] = RepairSettings.max_repairs
    window_days: Annotated[float, Field(gt=0, le=365)] = RepairSettings.window_days
    breaker_percent: Annotated[float, Field(ge=0, le=100)] = RepairSettings.breaker_percent
    reboot_timeout_s: Annotated[float, Field(ge=1, le=YEAR_S)] = RepairSettings.reboot_timeout_s
    settle_s: Annotated[float, Field(ge=0, le=86_400)] = RepairSettings.settle_s
    recovery_timeout_s: Annotated[float, Field(ge=1, le=86_400)] = RepairSettings.recovery_timeout_s


LISTS = {
    "settings": GpuSettings,
    "ignore": Ignore,
    "groups": Group,
    "watches": Watch,
    "health_watches": HealthWatch,
    "policies": Policy,
}


def _model(name: str, about: str, keys: dict[str, Any]) -> Any:
    """Each key may be left out."""
    fields: dict[str, Any] = {key: (kind | None, None) for key, kind in keys.items()}
    return create_model(name, __base__=Section, __doc__=about, **fields)


def _expect() -> Any:
    kinds = {}
    for kind, expectable in EXPECTABLE.items():
        values = {key: Amount if each.comparison is AT_LEAST else Texts for key, each in expectable.fields.items()}
        own = _model(f"named_{kind}", "It must be there. Its values take the place of those for all.", values)
        count = Annotated[int, Field(ge=0, le=MOST_ENTITIES)]
        keys = {"count": count, **values, "named": dict[str, own]}  # type: ignore[valid-type]
        kinds[kind] = _model(f"expect_{kind}", f"Of {expectable.plural}. A number is the least that passes.", keys)
    return _model("Expect", "What the node should have.", kinds)


def _thresholds() -> Any:
    rules = {}
    for rule in RULES.values():
        if rule.limits:
            about = f"The defaults: {', '.join(f'{name} {default:g}' for name, default in rule.limits.items())}."
            kinds = {name: Limit if default else Amount for name, default in rule.limits.items()}
            rules[rule.name] = _model(f"thresholds_{rule.name}", about, kinds)
    return _model("Thresholds", "The limits of the health rules.", rules)


@cache
def file_model() -> Any:
    """It is made on first use, from what the collectors and the rules have declared."""
    fields: dict[str, Any] = {
        "flags": (Any, None),
        "expect": (_expect() | None, None),
        "thresholds": (_thresholds() | None, None),
        "repair": (Repair | None, None),
    }
    for key, entry in LISTS.items():
        fields[key] = (Annotated[list[entry], Field(max_length=ENTRIES)] | None, None)  # type: ignore[valid-type]
    return create_model("hostengine", __base__=YamlSection, __doc__="The file of `hostengine --config`.", **fields)

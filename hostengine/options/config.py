"""Reads the file of --config. Nothing here looks at the node, so a file that is good on one is good on all."""

import argparse
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from dcgmi_py import types
from dcgmi_py.yaml_file import MalformedFile, UnusableFile, Value
from hostengine.core.entity import GPU, NVML_KINDS
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import FIELDS, field_ids
from hostengine.core.host import parse_bus_id
from hostengine.core.keys import require_key
from hostengine.core.names import kind_named, parse_uuid
from hostengine.core.site import Expected, Ignored, Wanted
from hostengine.export.documents import read_yaml
from hostengine.export.schema import validate
from hostengine.modules import policy
from hostengine.modules.config import entries
from hostengine.modules.config.settings import SETTINGS
from hostengine.modules.health.documents import HealthWatch
from hostengine.modules.health.ignored import parse_rule
from hostengine.modules.policy.stored import Policy
from hostengine.modules.repair.settings import RepairSettings
from hostengine.options import file_flags, sections
from hostengine.options.configured import Config
from hostengine.services.declarations import ALL, Declarations, DeclaredWatch
from hostengine.services.policies import parse_policy

Entry = TypeVar("Entry", bound=sections.OnGroup)

_URL = re.compile(r"(https?|\b(url|slack|discord|workflows?|ntfys?|mailtos?)):/*[^\s/]\S*", re.IGNORECASE)


def load(path: Path, parser: argparse.ArgumentParser) -> Config:
    """Raises UnusableFile. This can block."""
    try:
        return _read(read_yaml(path), path, parser)
    except UnusableFile as error:
        # An action's URL is a secret, also where a slip has made it a key or a name.
        raise UnusableFile(_URL.sub(_hidden, str(error))) from None


def _hidden(url: re.Match[str]) -> str:
    return url[0] if policy.is_example(url[0]) else "<URL>"


def json_schema(parser: argparse.ArgumentParser) -> dict[str, Any]:
    schema = sections.file_model().model_json_schema()
    schema["properties"]["flags"] = file_flags.json_schema(parser)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "additionalProperties": False}


def _read(top: Value, path: Path, parser: argparse.ArgumentParser) -> Config:
    if not top:  # It may be half written, and a reload would remove all that it has declared.
        raise top.malformed("is empty: write {} if it is to declare nothing")
    _refuse_likely_slips(top, parser)
    _refuse_empty_sections(top)
    _refuse_unknown_keys_of_actions(top)
    file = validate(sections.file_model(), top)
    return Config(
        flags=file_flags.read_flags(parser, top.get("flags")),
        expected=dict(_expected(_given(file.expect), top.get("expect"))),
        thresholds=_given(file.thresholds),
        ignored=tuple(map(_ignored, file.ignore or (), top.get("ignore").entries())),
        declarations=_declarations(file, top, path),
        repair=RepairSettings(**_given(file.repair)),
        settings=tuple(map(_settings, file.settings or (), top.get("settings").entries())),
    )


def _refuse_likely_slips(top: Value, parser: argparse.ArgumentParser) -> None:
    for key, value in top.members().items():
        if key in ("version", "metrics"):
            raise value.malformed("is a key of dcgm-exporter's file, which goes with --config-file and not --config")
        is_section = key in sections.file_model().model_fields and not value.has_shape("scalar")
        if key in file_flags.actions_by_key(parser) and not is_section:
            raise value.malformed("is a flag: put it under `flags`")


def _refuse_empty_sections(top: Value) -> None:
    for key, value in top.members().items():
        if key in sections.file_model().model_fields:
            _require_value(value, "[]" if key in sections.LISTS else "{}")


def _require_value(value: Value, empty: str) -> None:
    """It may be a template's empty variable, and must not switch a check off."""
    if value.is_empty() and not value.has_shape("mapping") and not value.has_shape("sequence"):
        raise value.malformed(f"has no value: write {empty} if it is to be empty")


def _refuse_unknown_keys_of_actions(top: Value) -> None:
    """Such a key is never shown: without a space after its colon, `url:` and the secret are one key."""
    known = types.Action.__annotations__
    policies = (each for each in top.get("policies").entries() if each.has_shape("mapping"))
    for action in (action for each in policies for action in each.get("actions").entries()):
        if action.has_shape("mapping") and action.members().keys() - known:
            raise action.malformed(f"has an unknown key: it takes {', '.join(known)}, with a space after each colon")


@contextmanager
def _at(place: Value) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise MalformedFile(f"{place.place}: {place.name}: {refusal}") from None


def _ignored(given: sections.Ignore, place: Value) -> Ignored:
    ignorable = parse_rule(given.rule)
    for name, entry in zip(given.entities or (), place.get("entities").entries(), strict=True):
        with _at(entry):
            ignorable.require_possible_on(name)
    return Ignored(ignorable.rule, tuple(given.entities) if given.entities else None)


def _settings(given: sections.GpuSettings, place: Value) -> entries.Entry:
    if not given.gpus and not given.model:
        raise place.malformed(f"needs `gpus` or `model`: write `gpus: {ALL}` for every GPU")
    names = given.gpus or [ALL]
    if ALL in names and len(names) > 1:
        raise place.get("gpus").malformed(f"must be {ALL}, or a list of bus ids and UUIDs, and not both")
    values = given.model_dump(include=set(SETTINGS), exclude_none=True)
    if not values:
        raise place.malformed(f"needs at least one of {', '.join(SETTINGS)}")
    if given.locked_clocks_mhz and given.locked_clocks_mhz != sorted(given.locked_clocks_mhz):
        raise place.get("locked_clocks_mhz").malformed("must have the lowest clock first")
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    cards = tuple(parse_bus_id(name) or parse_uuid(name) or name for name in names if name != ALL)
    return entries.Entry(settings, cards, given.model, given.on_drift, given.required)


def _given(section: sections.Section | None) -> dict[str, Any]:
    return section.model_dump(exclude_none=True) if section else {}


def _expected(kinds: dict[str, Any], section: Value) -> Iterator[tuple[str, Expected]]:
    for kind, given in kinds.items():
        count = given.pop("count", 0)
        named = {}
        for name, own in given.pop("named", {}).items():
            place = section.get(kind, "named", name)
            _require_value(place, "{}")
            with _at(place):
                key = require_key(kind, name.removeprefix(f"{kind}:"))
            if key in named:
                raise place.malformed("is given twice")
            named[key] = _wanted(own)
        yield kind, Expected(count, _wanted(given), named)


def _wanted(values: Mapping[str, Any]) -> dict[str, Wanted]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def _declarations(file: Any, top: Value, path: Path) -> Declarations:
    groups: dict[str, tuple[str, ...]] = {}
    for group, place in zip(file.groups or (), top.get("groups").entries(), strict=True):
        if group.name in (ALL, *groups):
            raise place.get("name").malformed(f"is taken: there is already a group {quoted(group.name)}")
        groups[group.name] = tuple(group.entities)

    def on_groups(entries: list[Entry] | None, key: str, may_repeat: bool = False) -> Iterator[tuple[Entry, Value]]:
        seen = set()
        for entry, place in zip(entries or (), top.get(key).entries(), strict=True):
            if entry.group not in (ALL, *groups):
                raise place.get("group").malformed(f"must be {ALL}, or the name of one of this file's `groups`")
            if entry.group in seen and not may_repeat:
                raise place.malformed(f"is a second one for the group {quoted(entry.group)}, which can have only one")
            seen.add(entry.group)
            yield entry, place

    watches = on_groups(file.watches, "watches", may_repeat=True)
    policies = on_groups(file.policies, "policies")
    kinds = {name: _kinds_of_devices(entities) for name, entities in groups.items()}
    return Declarations(
        file=str(path),
        groups=groups,
        watches=[_watch(each, place, kinds) for each, place in watches],
        health_watches={each.group: _health(each) for each, _ in on_groups(file.health_watches, "health_watches")},
        policies={each.group: _policy(each, place, kinds) for each, place in policies},
    )


def _kinds_of_devices(names: Collection[str]) -> set[str]:
    """A MIG instance has its GPU's fields."""
    return {GPU if kind in NVML_KINDS else kind for kind in map(kind_named, names)}


def _require_in_group(what: str, fields: Collection[int], group: str, kinds: set[str]) -> None:
    needed = [kind for field in fields for kind in FIELDS[field].kinds]
    if kinds.isdisjoint(needed):
        example = f'{{name: NAME, entities: ["{needed[0]}:*"]}}'
        raise Refusal(
            Code.INVALID,
            f"{what} needs a {needed[0]}, and the group {quoted(group)} has only {', '.join(sorted(kinds))}: "
            f"put {example} under `groups`, and write `group: NAME` here",
        )


def _watch(given: sections.Watch, place: Value, kinds: Mapping[str, set[str]]) -> DeclaredWatch:
    fields = field_ids(given.fields)
    if given.group != ALL:  # Unlike a policy, a watch on that one reaches every kind.
        with _at(place):
            for field in fields:
                _require_in_group(FIELDS[field].name, [field], given.group, kinds[given.group])
    return DeclaredWatch(given.group, fields, given.interval_s, given.max_age_s)


def _health(given: sections.HealthWatch) -> HealthWatch:
    return HealthWatch(None if ALL in given.systems else tuple(dict.fromkeys(given.systems)), given.interval_s)


def _policy(given: sections.Policy, place: Value, kinds: Mapping[str, set[str]]) -> Policy:
    in_group = {GPU} if given.group == ALL else kinds[given.group]
    with _at(place):
        parsed = parse_policy(given.conditions, given.actions, given.clear_after_s)
        policy.require_well_formed_actions(parsed)
        for condition in parsed.conditions:
            if condition.fields:
                _require_in_group(condition.label, condition.fields, given.group, in_group)
    return parsed

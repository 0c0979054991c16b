"""The incidents that the configuration file takes out of every verdict."""

import re
from typing import NamedTuple

from hostengine.core import problems
from hostengine.core.entity import GPU
from hostengine.core.errors import Code, Refusal, closest, quoted
from hostengine.core.kernel_lines import MATCHERS
from hostengine.core.keys import require_key
from hostengine.core.names import find_present, kind_named
from hostengine.core.node import Node
from hostengine.core.remembered import MISSING
from hostengine.core.site import SETTING_NAMES, UNMET_SETTINGS
from hostengine.core.xids import meaning
from hostengine.modules.health import expected
from hostengine.modules.health.faults import KERNEL_ERRORS
from hostengine.modules.health.incidents import NO_ANSWER
from hostengine.rules import RULES, Incident, all_systems
from hostengine.rules.expectable import EXPECTABLE

_XID = re.compile(r"xid(_[1-9][0-9]{0,5})?")
_OF_A_SLOT = ("slot_empty", "card_unbound", "reset_unfinished")
_WITH_A_CODE = ("sxid",)
_OWN_TROUBLES = ("part_failed", "state_lost", "state_unreadable", "left_group")


class Ignorable(NamedTuple):
    rule: str  # As incidents spell it.
    kinds: set[str]  # Of the entities that can have it. There are none if only the node can.

    def require_possible_on(self, name: str) -> None:
        if not self.kinds:
            raise _invalid(f"{self.rule} is an incident of the node, and of no entity: leave out `entities`")
        if kind_named(name) not in self.kinds:
            raise _invalid(f"{quoted(name)} cannot have {self.rule}: only a {' or '.join(sorted(self.kinds))} can")


def parse_any_rule(rule: str) -> str:
    """For a policy, which can also name the engine's own troubles. Returns it as incidents spell it."""
    if rule in _OWN_TROUBLES:
        return rule
    code = rule.removeprefix("xid_")
    if _XID.fullmatch(rule) and code.isdecimal() and not meaning(int(code)).is_incident:
        raise _invalid(f"XID {code} raises no incident: put it under xid_numbers")
    return parse_rule(rule, "that a policy can name").rule


def parse_rule(rule: str, use: str = "that can be ignored") -> Ignorable:
    """Refuses one that no incident can have. A subject may follow the name, as in `slot_empty:BUS_ID`."""
    if _XID.fullmatch(rule):
        return Ignorable(rule, {GPU})
    name, colon, subject = rule.partition(":")
    kinds = _kinds_by_name()
    if name not in kinds:
        likely = closest(name, kinds)
        advice = f"did you mean {likely}?" if likely else "give an incident's `rule`, such as gpu_hot or xid_63"
        raise _invalid(f"{quoted(rule)} is not a rule {use}: {advice}")
    if not colon:
        return Ignorable(rule, kinds[name])
    if name in expected.NAMES:
        return _of_declaration(name, subject)
    if name in UNMET_SETTINGS:
        if subject not in SETTING_NAMES:
            raise _invalid(f"{quoted(subject)} cannot follow {name}: give {', '.join(SETTING_NAMES)}")
        return Ignorable(rule, {GPU})
    if name in _OF_A_SLOT:
        return Ignorable(f"{name}:{require_key(GPU, subject)}", set())
    if name in _WITH_A_CODE:
        return _of_code(name, subject)
    raise _invalid(f"no incident is {quoted(rule)}: write {name} alone, and name any entities under `entities`")


def _kinds_by_name() -> dict[str, set[str]]:
    """Not the engine's own troubles, such as a failed part: they say that other rules were not run."""
    logged = [name for matcher in MATCHERS for name in matcher.names]
    of_node = [*logged, *problems.KINDS, "kernel_log_gap", "kernel_log_unreadable", expected.TOO_FEW, expected.ABSENT]
    kinds: dict[str, set[str]] = {name: set() for name in of_node}
    kinds |= {name: {GPU} for name in (*KERNEL_ERRORS, *UNMET_SETTINGS)}
    kinds |= {name: {rule.kind} for name, rule in RULES.items()}  # A logged fault with a rule's name is an entity's.
    for system in all_systems():
        kinds[f"no_{system}_data"] = {rule.kind for rule in RULES.values() if rule.system == system}
    kinds[NO_ANSWER] = {rule.kind for rule in RULES.values()}
    kinds[MISSING] = kinds[NO_ANSWER] - {GPU}
    kinds[expected.UNEXPECTED] = kinds[expected.UNREAD] = {kind for kind, each in EXPECTABLE.items() if each.fields}
    return kinds


def _of_declaration(name: str, subject: str) -> Ignorable:
    """What cannot be read has the subject of the incident that it stands for."""
    choices = []
    if name in (expected.TOO_FEW, expected.UNREAD):
        if subject in EXPECTABLE:
            return Ignorable(f"{name}:{subject}", set())
        choices += list(EXPECTABLE)
    if name in (expected.UNEXPECTED, expected.UNREAD):
        kinds = {kind for kind, each in EXPECTABLE.items() if subject in each.fields}
        if kinds:
            return Ignorable(f"{name}:{subject}", kinds)
        choices += sorted({key for each in EXPECTABLE.values() for key in each.fields})
    if name in (expected.ABSENT, expected.UNREAD):
        kind, _, key = subject.partition(":")
        if kind in EXPECTABLE:
            return Ignorable(f"{name}:{kind}:{require_key(kind, key)}", set())
        choices.append("an entity's KIND:KEY")
    raise _invalid(f"{quoted(subject)} cannot follow {name}: give {', '.join(choices)}")


def _of_code(name: str, subject: str) -> Ignorable:
    """The fault of an entity that is not found is the node's, and has the entity's name before the code."""
    kind = RULES[name].kind
    path, _, code = subject.rpartition(":")
    if not re.fullmatch("0|[1-9][0-9]*", code):
        raise _invalid(f"{quoted(subject)} cannot follow {name}: give a code, such as 20034")
    if path:
        return Ignorable(f"{name}:{kind}:{require_key(kind, path.removeprefix(f'{kind}:'))}:{code}", set())
    return Ignorable(f"{name}:{code}", {kind})


def _invalid(message: str) -> Refusal:
    return Refusal(Code.INVALID, message)


def is_ignored(node: Node, incident: Incident) -> bool:
    for entry in node.ignored:
        if entry.rule not in (incident.name, incident.rule):
            continue
        if entry.entities is None or incident.entity in find_present(node.registry, entry.entities):
            return True
    return False

"""From a request to the tests and their settings. Whatever is wrong with it is refused here, before anything runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product

from dcgmi_py import types
from hostengine import worker
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.worker import Test
from hostengine.worker.catalogue import DAY_S, Number, Parameter, Setting

SOFTWARE = Test(
    "software",
    1,
    "Deployment",
    """Looks at the library, nouveau, a missing GPU (if none is named), device files, persistence mode, PCIe width,
    open XID incidents, and every health rule on fresh values. An acknowledged incident still counts. A drill does not.
    """,
    {"require_persistence_mode": True, "skip_device_test": False, "expected_pci_width": Number(0, 0, 64)},
)
COLLECTIVE = worker.TESTS["mnubergemm"]
_LOADS = sorted(worker.TESTS.values(), key=lambda test: (test.level or 1, test.category, test.name))
TESTS = {test.name: test for test in (SOFTWARE, *_LOADS)}  # In the order that they run.
ALIASES = {"sm_stress": "diagnostic", "pulse": "pulse_test", "deployment": "software"}
FOREIGN = ("nvbandwidth", "nccl_tests", "eud", "cpu_eud", "rist")  # DCGM starts other programs for these.
SLACK_S = 300  # What a test may take beyond its duration.

Given = Mapping[str, str | float | bool]
Settings = dict[str, Setting]


@dataclass(frozen=True)
class Request:
    level: int | None = None
    tests: Sequence[str] = ()
    parameters: Given = field(default_factory=dict)  # By "test.key", or by "key" for every test that has it.
    models: Mapping[str, Given] = field(default_factory=dict)  # Defaults for them, by PCI device id.
    force: bool = False
    fail_early: bool = False
    timeout_s: float | None = None
    ignored_errors: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By GPU id, or "*".
    ignored_clock_events: int = 0


class Plan:
    def __init__(self, request: Request, tests: Sequence[Test] = ()) -> None:
        self.request, self.tests = request, list(tests or _choose(request))
        self._given = _parse(request.parameters)
        self._models: dict[str, dict[tuple[str, str], Setting]] = {}
        self.unused: dict[str, list[str]] = {}  # A site's file also has keys that only tune DCGM's own tests.
        for model, given in request.models.items():
            known = {name: value for name, value in given.items() if _targets(name)}
            self._models[model.lower()] = _parse(known)
            self.unused[model.lower()] = sorted(given.keys() - known.keys())
        for test, device_id in product([test for test in self.tests if test.load], [None, *self._models]):
            if deadline_s(settings := self.settings(test, device_id)) <= _duration_s(settings):
                raise Refusal(Code.INVALID, f"the deadline of {test.name} must be over its {_duration_s(settings):g} s")
        if request.timeout_s is not None:
            require_range("timeout_s", request.timeout_s, 1, 60 * DAY_S)
            lasts = sum(float(self._given.get((test.name, "test_duration"), 0)) for test in self.tests)
            if lasts >= request.timeout_s:
                raise Refusal(Code.INVALID, f"the timeout must be over the {lasts:g} s that test_duration asks for")

    @property
    def has_load(self) -> bool:
        return any(test.load for test in self.tests)

    def settings(self, test: Test, device_id: str | None) -> Settings:
        given = self._models.get(device_id or "", {}) | self._given
        return {key: given.get((test.name, key), default) for key, default in _defaults(test).items()}


def describe_tests() -> list[types.DiagnosticTest]:
    return [
        types.DiagnosticTest(name=test.name, level=test.level, category=test.category, parameters=_defaults(test))
        for test in TESTS.values()
    ]


def deadline_s(settings: Settings) -> float:
    return float(settings["deadline"]) or _duration_s(settings) + SLACK_S


def _duration_s(settings: Settings) -> float:
    return float(settings.get("test_duration", settings.get("time_to_run", 0)))


def _defaults(test: Test) -> Settings:
    return {key: kind.default if isinstance(kind, Number) else kind for key, kind in test.parameters.items()}


def _spelled(name: str) -> str:
    name = name.strip().lower().replace(" ", "_")
    return ALIASES.get(name, name)


def _choose(request: Request) -> list[Test]:
    if (request.level is None) == (not request.tests):
        raise Refusal(Code.INVALID, "give either a level or tests")
    if request.level is not None:
        require_range("level", request.level, 1, 4)
        return [test for test in TESTS.values() if test.level and test.level <= request.level]
    names, offered = [_spelled(name) for name in request.tests], [name for name in TESTS if name != COLLECTIVE.name]
    for name in names:
        if name not in offered:
            code = Code.NOT_SUPPORTED if name in (*FOREIGN, COLLECTIVE.name) else Code.INVALID
            raise Refusal(code, f"there is no test {quoted(name)} here: give a level, or some of {', '.join(offered)}")
    return [test for test in TESTS.values() if test is SOFTWARE or test.name in names]


def _targets(name: str) -> list[tuple[str, str]]:
    test, dot, key = (part.strip().lower() for part in name.partition("."))
    tests, key = ([_spelled(test)], key) if dot else (list(TESTS), test)
    return [(test, key) for test in tests if test in TESTS and key in TESTS[test].parameters]


def _parse(given: Given) -> dict[tuple[str, str], Setting]:
    settings: dict[tuple[str, str], Setting] = {}
    for name in sorted(given, key=lambda name: "." in name):  # The one for a single test wins.
        if not (targets := _targets(name)):
            every = [f"{test.name}.{key}" for test in TESTS.values() for key in test.parameters]
            likely = "".join(f". Is it {match}?" for match in get_close_matches(name[:100].lower(), every, 1, 0.8))
            raise Refusal(Code.INVALID, f"there is no parameter {quoted(name)}: `diag --tests` lists them{likely}")
        settings |= {(test, key): _value(name, TESTS[test].parameters[key], given[name]) for test, key in targets}
    return settings


def _value(name: str, kind: Parameter, given: object) -> Setting:
    text = str(given).strip().lower()
    if isinstance(kind, bool):
        if text not in ("true", "false", "1", "0"):
            raise Refusal(Code.INVALID, f"{name} must be true or false, not {quoted(given)}")
        return text in ("true", "1")
    if isinstance(kind, str):
        letters = [word[0] for word in text.split(",") if word] if "," in text or len(text) > len(kind) else text
        if not letters or not set(letters) <= set(kind):
            raise Refusal(Code.INVALID, f"{name} must be some of the letters {kind}, not {quoted(given)}")
        return "".join(dict.fromkeys(letters))
    try:
        number = float(text)
    except ValueError:
        raise Refusal(Code.INVALID, f"{name} must be a number, not {quoted(given)}") from None
    require_range(name, number, kind.low, kind.high)
    return number

"""The tests, and how the parameters of a request or of a file become their settings."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hostengine import worker
from hostengine.core.errors import Code, Refusal, closest, quoted, require_range
from hostengine.modules.diagnostics import dcgm_keys
from hostengine.worker import Test
from hostengine.worker.catalogue import Number, Parameter, Setting

SOFTWARE = Test(
    "software",
    1,
    "Deployment",
    """Looks at the library, nouveau, the node's problems (if no GPU is named), device files, persistence mode, PCIe
    width, leaked memory, open XID incidents, and every health rule on fresh values. An acknowledged incident still
    counts. A drill does not.
    """,
    {"require_persistence_mode": False, "skip_device_test": False, "expected_pci_width": Number(0, 0, 64)},
)
_LOADS = sorted(worker.TESTS.values(), key=lambda test: (test.level or 1, test.category, test.name))
TESTS = {test.name: test for test in (SOFTWARE, *_LOADS)}  # In the order that they run.
ALIASES = {"pulse": "pulse_test", "deployment": "software", "gpu_memory": "memory"}

Given = Mapping[str, str | float | bool]
Key = tuple[str, str]  # A test, and one of its parameters.

STRESS_TARGET = "targeted_stress.target_stress"
EXPECTED_WIDTH = ("software", "expected_pci_width")
MIN_WIDTHS = [("pcie", key) for key in TESTS["pcie"].parameters if key.endswith(".min_pci_width")]


class SettingsOfTest(dict[str, Setting]):
    """Those of one test. `given` has the keys that were not left to their defaults."""

    def __init__(self, test: Test, values: Mapping[Key, Setting]) -> None:
        own = {key: value for (name, key), value in values.items() if name == test.name}
        super().__init__(defaults(test) | own)
        self.given = frozenset(own)

    @property
    def duration_s(self) -> float:
        return float(self.get("test_duration", self.get("time_to_run", 0)))


class Parsed(NamedTuple):
    values: dict[Key, Setting]
    unused: list[str]


def defaults(test: Test) -> dict[str, Setting]:
    return {key: kind.default if isinstance(kind, Number) else kind for key, kind in test.parameters.items()}


def canonical_name(test: str) -> str:
    name = test.strip().lower().replace(" ", "_")
    return ALIASES.get(name, name)


def parse(given: Given) -> Parsed:
    """A key that is neither ours nor DCGM's is refused."""
    parsed = _resolve(_by_full_name(given))
    for name in parsed.unused:
        if not dcgm_keys.is_known(name):
            ours = [f"{test.name}.{key}" for test in TESTS.values() for key in test.parameters]
            likely = closest(name, [*ours, *dcgm_keys.KEYS])
            guess = f". Is it {likely}?" if likely else ""
            raise Refusal(Code.INVALID, f"there is no parameter {quoted(name)}: `diag --tests` lists them{guess}")
    return parsed


def without_effect(given: Given, tests: Iterable[Test]) -> list[str]:
    running = {test.name for test in tests}

    def tests_with(name: str) -> set[str]:
        return {test for test, _ in _with_shared_width(dict.fromkeys(_targets(name), 1))}

    return [name for name in _by_full_name(given) if not tests_with(name) & running]


def parse_entry(given: Given) -> Parsed:
    """An entry of a configuration file. That may be for any release of DCGM, so an unknown key is only reported."""
    named = _by_full_name(given)
    # DCGM measured such a target on the tensor cores, which our single-precision products do not use.
    uses_tensor_cores = str(named.get("targeted_stress.always_use_tensor")).lower() in ("true", "1")
    if uses_tensor_cores and STRESS_TARGET in named:
        del named[STRESS_TARGET]
        parsed = _resolve(named)
        return parsed._replace(unused=[*parsed.unused, STRESS_TARGET])
    return _resolve(named)


def _resolve(named: Mapping[str, object]) -> Parsed:
    values: dict[Key, Setting] = {}
    unused = []
    for name in sorted(named, key=lambda name: name.count(".")):  # The most exact name wins.
        targets = _targets(name)
        for test, key in targets:
            values[test, key] = _value(name, TESTS[test].parameters[key], named[name])
        if not targets:
            unused.append(name)
    return Parsed(_with_shared_width(values), unused)


def _by_full_name(given: Given) -> dict[str, object]:
    named: dict[str, object] = {}
    for spelling, value in given.items():
        test, dot, key = spelling.partition(".")
        name = f"{canonical_name(test)}.{key.strip().lower()}" if dot else test.strip().lower()
        earlier = named.setdefault(name, value)
        if str(earlier).lower() != str(value).lower():
            raise Refusal(Code.INVALID, f"{quoted(name)} is given twice with different values, as {quoted(spelling)}")
    return named


def _targets(name: str) -> list[Key]:
    test, dot, key = name.partition(".")
    if not dot:
        return [(each.name, name) for each in TESTS.values() if name in each.parameters]
    keys = TESTS[test].parameters if test in TESTS else {}
    # "pcie.min_pci_width" stands for that key of every subtest.
    return [(test, each) for each in keys if key in (each, each.rpartition(".")[2])]


def _with_shared_width(values: dict[Key, Setting]) -> dict[Key, Setting]:
    """A width that is declared for `software` or for `pcie` counts in both."""
    if values.get(EXPECTED_WIDTH):
        return dict.fromkeys(MIN_WIDTHS, values[EXPECTED_WIDTH]) | values
    if minimums := [values[key] for key in MIN_WIDTHS if key in values]:
        return values | {EXPECTED_WIDTH: max(minimums)}
    return values


def _value(name: str, kind: Parameter, given: object) -> Setting:
    text = str(given).strip().lower()
    if isinstance(kind, bool):
        if text not in ("true", "false", "1", "0"):
            raise Refusal(Code.INVALID, f"{name} must be true or false, not {quoted(given)}")
        return text in ("true", "1")
    if isinstance(kind, str):
        is_words = "," in text or len(text) > len(kind)  # As in "half,single" for "hs".
        letters = [word[0] for word in text.split(",") if word] if is_words else text
        if not letters or not set(letters) <= set(kind):
            raise Refusal(Code.INVALID, f"{name} must be some of the letters {kind}, not {quoted(given)}")
        return "".join(dict.fromkeys(letters))
    try:
        number = float(text)
    except ValueError:
        raise Refusal(Code.INVALID, f"{name} must be a number, not {quoted(given)}") from None
    require_range(name, number, kind.low, kind.high)
    return number

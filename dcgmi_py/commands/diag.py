"""Test the GPUs, from a look of seconds to a burn-in."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, comma_list, require, whole_number
from dcgmi_py.diagnostics import documents, parameters, results, table
from dcgmi_py.diagnostics.json_only import json_only, value_of
from dcgmi_py.diagnostics.processes import temporary_engine
from dcgmi_py.errors import NotRunning
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import note_simulation, print_columns, print_json, progress, timestamp
from dcgmi_py.signals import catching_signals
from dcgmi_py.version import DCGM_RELEASES, DCGM_VARIABLE, dcgm_major

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py import types

EXAMPLE = "dcgmi_py diag -r 2 -i 0,1"
POLL_S = 0.25
# The kinds of finding that blame the node, and not one GPU.
NODE_FINDINGS = ("library", "nouveau", "missing_gpu", "node_problem")
# dcgmi's flags for its own logs and timers. The engine always samples each second, and keeps the report.
WITHOUT_EFFECT = ("--check-interval", "--watch-frequency", "--statspath", "--debugLogFile", "--debugLevel", "-d")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-r", "--run", metavar="LEVEL|TESTS", type=comma_list, help="1 to 4, quick, medium, long, xlong, or test names")
    add("-i", "--entity-id", "--gpuList", metavar="GPUS", type=comma_list, help="default: all")
    add("-g", "--group", metavar="ID", type=whole_number, help="in place of -i")
    parameters.add_parameters(parser, "diagnostic.test_duration=60")
    add("-c", "--configfile", metavar="FILE", help="parameters by model, in DCGM's YAML")
    add("-t", "--timeout", metavar="SECONDS", type=whole_number, default=0, help="for each iteration")
    add("--iterations", metavar="N", type=whole_number, default=1, help="repeat, until one does not pass")
    add("--fail-early", action="store_true", help="end a GPU's tests at its first fault")
    add("-n", "--expectedNumEntities", metavar="gpu:N", help="refuse to start unless this many GPUs answer")
    mask = "reasons for slow clocks that do not count, such as SW_THERMAL"
    add("--clocksevent-mask", "--throttle-mask", metavar="NAMES", type=parameters.clock_events, default=0, help=mask)
    codes = "as in 29,46 or gpu0:29;gpu1:46"
    add("--ignoreErrorCodes", metavar="CODES", type=parameters.ignored_errors, default={}, help=codes)
    add("-v", "--verbose", action="store_true", help="also show what was measured")
    add("-j", "--json", action="store_true", help="dcgmi's JSON")
    shape = f"3 for DCGM 3's JSON and table; or set ${DCGM_VARIABLE}"
    add("--json-version", choices=list(DCGM_RELEASES), default=dcgm_major(), help=shape)
    parameters.add_strict(parser)
    add("--tests", action="store_true", help="list the tests and their parameters")
    add("--list", action="store_true", help="list the stored reports")
    add("--show", metavar="ID", type=whole_number, help="print a stored report")
    add("--stop", metavar="ID", type=whole_number, help="stop a running diagnostic")
    add(*WITHOUT_EFFECT, dest="unused", help=argparse.SUPPRESS)
    add("--statsonfail", "--enable-heartbeat", dest="unused", action="store_true", help=argparse.SUPPRESS)
    add_format(parser)


def output_context(words: Sequence[str]) -> AbstractContextManager[None]:
    return json_only(words, _refusal)


def _refusal(message: str, words: Sequence[str]) -> documents.Document:
    major = value_of("--json-version", words) or dcgm_major()
    document = documents.of_refusal(message, major if major in DCGM_RELEASES else "4")
    is_repeated = value_of("--iterations", words) not in (None, "1")
    return documents.of_iterations([document], has_passed=False) if is_repeated else document


def run(client: Client, arguments: argparse.Namespace) -> None:
    chosen = [arguments.run, arguments.tests, arguments.list, arguments.show is not None, arguments.stop is not None]
    require(sum(map(bool, chosen)) == 1, "give one of -r, --tests, --list, --show and --stop: `-r 1` takes seconds")
    require(arguments.json_version in DCGM_RELEASES, f"${DCGM_VARIABLE} must be 3 or 4")
    arguments.strict = parameters.is_strict(arguments)
    if arguments.list:
        _list(client, arguments)
    elif arguments.stop is not None:
        _stop(client, arguments)
    elif arguments.show is not None:
        _conclude([client.diagnostic(arguments.show)], arguments)
    else:
        _run_on_an_engine(client, arguments)


def _run_on_an_engine(client: Client, arguments: argparse.Namespace) -> None:
    request = _request(arguments) if arguments.run else {}
    with _running_or_temporary_engine(client, arguments) as engine:
        if arguments.tests:
            _list_tests(engine, arguments)
            return
        if arguments.expectedNumEntities is not None:
            parameters.require_count(arguments.expectedNumEntities, engine.gpus())
        reports, was_interrupted = _iterate(engine, request, arguments)
    if arguments.unused:
        reports[0]["notes"].append("the flags for DCGM's own logs, statistics and timers have no effect")
    _conclude(reports, arguments, was_interrupted)


def _request(arguments: argparse.Namespace) -> dict[str, object]:
    require(arguments.iterations, "--iterations must be 1 or more")
    require(arguments.entity_id is None or arguments.group is None, "give either -i or -g")
    level = parameters.level_of(arguments.run)
    entities = parameters.without_cpus(arguments.entity_id) if arguments.entity_id else None
    return {
        "level": level,
        "tests": arguments.run if level is None else [],
        "entities": entities,
        "group": arguments.group,
        "parameters": parameters.parse(arguments.parameters),
        "models": _models(arguments.configfile),
        "force": arguments.force,
        "fail_early": arguments.fail_early,
        "timeout_s": arguments.timeout or None,
        "ignored_errors": arguments.ignoreErrorCodes,
        "ignored_clock_events": arguments.clocksevent_mask,
    }


def _models(path: str | None) -> dict[str, dict[str, str]]:
    if not path:
        return {}
    from dcgmi_py.diagnostics.models import read_models  # It loads PyYAML.

    return read_models(path)


@contextmanager
def _running_or_temporary_engine(client: Client, arguments: argparse.Namespace) -> Iterator[Client]:
    with ExitStack() as stack:
        try:
            client.driver()
        except NotRunning:
            if arguments.host is not None:  # A temporary engine would test this machine, and not that host.
                raise
            progress("no engine is running: starting one for this run")
            client = stack.enter_context(temporary_engine())
        stack.callback(note_simulation, client)
        yield client


def _iterate(
    client: Client, request: dict[str, object], arguments: argparse.Namespace
) -> tuple[list[types.Diagnostic], bool]:
    reports: list[types.Diagnostic] = []
    with catching_signals() as signals:
        for number in range(1, arguments.iterations + 1):
            report = client.start_diagnostic(**request)  # type: ignore[arg-type]
            start = time.monotonic()
            while report["state"] == "running" and not signals:
                iteration = f"iteration {number}, " if arguments.iterations > 1 else ""
                progress(f"{iteration}{_activity(report)}: {time.monotonic() - start:.0f} s")
                time.sleep(POLL_S)
                report = client.diagnostic(report["id"])
            if signals:
                report = client.stop_diagnostic(report["id"], "its client got a signal")
            reports.append(report)
            progress("")
            if signals or results.exit_code([results.with_strictness(report, arguments.strict)]):
                break
    return reports, bool(signals)


def _activity(report: types.Diagnostic) -> str:
    tests = report["tests"]
    waiting = [result for result in report["results"] if result["status"] in ("running", "pending")]
    test = waiting[0]["test"] if waiting else tests[-1]
    return f"test {tests.index(test) + 1} of {len(tests)}, {test}"


def _conclude(reports: list[types.Diagnostic], arguments: argparse.Namespace, was_interrupted: bool = False) -> None:
    judged = [results.with_strictness(report, arguments.strict) for report in reports]
    code = results.exit_code(judged)
    if was_interrupted and code not in (Exit.ISOLATE, Exit.DIAGNOSTIC_FAILED):
        code = Exit.DIAGNOSTIC_KILLED
    if arguments.format == "json":
        print_json(reports if arguments.iterations > 1 else reports[0])
    else:
        _print_as_dcgmi(judged, code, arguments)
    if code:
        raise Failure(code, _why_not_passed(judged[-1]))


def _print_as_dcgmi(reports: list[types.Diagnostic], code: int, arguments: argparse.Namespace) -> None:
    is_repeated = arguments.iterations > 1
    if arguments.json:
        each = [documents.of_report(report, arguments.json_version) for report in reports]
        print_json(documents.of_iterations(each, has_passed=not code) if is_repeated else each[0])
        return
    for number, report in enumerate(reports, 1):
        if is_repeated:
            print(f"Iteration {number} of {arguments.iterations}:")
        table.print_table(report, arguments.json_version, arguments.verbose)


def _why_not_passed(report: types.Diagnostic) -> str:
    faulty = []
    for result in report["results"]:
        for finding in result["findings"]:
            if finding["status"] == "fail":
                faulty.append("the node" if finding["kind"] in NODE_FINDINGS else f"GPU {result['gpu']}")
    if faulty:
        return f"the diagnostic found fault with {', '.join(dict.fromkeys(faulty))}"
    return report["reason"] or "not every test ran, so this says nothing good or bad of the GPUs"


def _stop(client: Client, arguments: argparse.Namespace) -> None:
    report = client.stop_diagnostic(arguments.stop)
    if arguments.format == "json" or arguments.json:
        print_json(report)
    else:
        print(f"Diagnostic {arguments.stop}: {report['state']}.")


def _list(client: Client, arguments: argparse.Namespace) -> None:
    entries = client.diagnostics()
    if arguments.format == "json" or arguments.json:
        print_json(entries)
    else:
        print_columns([["ID", "Started", "GPUs", "Tests", "State", "Verdict"], *map(_entry_row, entries)])


def _entry_row(entry: types.DiagnosticEntry) -> list[str]:
    *earlier, last = entry["tests"]
    gpus = ",".join(map(str, entry["gpus"]))
    tests = f"{last} +{len(earlier)}" if earlier else last
    return [str(entry["id"]), timestamp(entry["started"])[:19], gpus, tests, entry["state"], entry["verdict"] or ""]


def _list_tests(client: Client, arguments: argparse.Namespace) -> None:
    tests = client.diagnostic_tests()
    if arguments.format == "json" or arguments.json:
        print_json(tests)
        return
    for test in tests:
        when = f"from level {test['level']}" if test["level"] else "by name"
        print(f"{test['name']} ({when})")
        for key, default in test["parameters"].items():
            text = f"{default:g}" if isinstance(default, float) else str(default).lower()
            print(f"    {key}={text}")

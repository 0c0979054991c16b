"""Test the links between the GPUs of many nodes."""

from __future__ import annotations

import argparse
import os
import shlex
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from dcgmi_py import Client, types
from dcgmi_py.arguments import add_format, require, whole_number
from dcgmi_py.diagnostics import documents, parameters, results, table
from dcgmi_py.diagnostics.blame import pairs
from dcgmi_py.diagnostics.json_only import json_only
from dcgmi_py.diagnostics.launch import command_line, launch, parse_hosts
from dcgmi_py.exits import Exit, Failure, exit_for
from dcgmi_py.output import Row, note, print_json

EXAMPLE = "dcgmi_py mndiag --hostList 'node1;node2;node3'"
TEST = "mnubergemm"
TROUBLE_EXITS = {
    "stopped": Exit.DIAGNOSTIC_STOPPED,
    "dropped_out": Exit.TEST_DID_NOT_RUN,
    "unreachable": Exit.NODE_NOT_AVAILABLE,
}

# A node's `host`, its `report`, and its `trouble`: the error that kept it from finishing. The last two may be None.
Node = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hostList", required=True, metavar="HOST[:PORT][=GPUS];...", help="as in 'node1;node2=0,1,4-7'")
    add("-r", "--run", choices=[TEST], type=str.lower, default=TEST, help="the only test")
    parameters.add_parameters(parser, f"{TEST}.time_to_run=600")
    launcher = "srun" if "SLURM_JOB_ID" in os.environ else "mpirun"
    add("--launcher", choices=["mpirun", "srun"], default=launcher, help="default: srun in a Slurm job, else mpirun")
    add("--launcher-flags", metavar="TEXT", type=shlex.split, default=[], help="as in --launcher-flags='--mpi=pmix'")
    tokens = "where each node has its engine's token, with {host} and {port} filled in (default: the state folder)"
    add("--node-token-file", metavar="PATH", help=tokens)
    add("--lease", metavar="SECONDS", type=whole_number, default=30, help="how long a node waits for a dead run (30)")
    add("--hostEngineAddress", help=argparse.SUPPRESS)  # dcgmi's. No engine leads the others here.
    add("-v", "--verbose", action="store_true", help="also show the rate between every two nodes")
    add("-j", "--json", action="store_true", help="dcgmi's JSON")
    parameters.add_strict(parser)
    add_format(parser)


def output_context(words: Sequence[str]) -> AbstractContextManager[None]:
    return json_only(words, _refusal)


def _refusal(message: str, words: Sequence[str]) -> documents.Document:
    return _document([documents.refused(message)], "Fail", {"num_hosts": 0, "num_entities": 0}, [], [message])


def run(client: Client, arguments: argparse.Namespace) -> None:
    require(not arguments.token_file, "each node has its own token: give --node-token-file")
    hosts = parse_hosts(arguments.hostList)
    token_file = arguments.node_token_file
    settings = parameters.parse(arguments.parameters)
    is_strict = parameters.is_strict(arguments)
    order = {
        "coordinator": f"mndiag on {socket.gethostname()} (process {os.getpid()})",
        "hosts": hosts,
        "parameters": settings,
        "force": arguments.force,
        "ttl_s": arguments.lease,
        "token_file": token_file and os.path.abspath(token_file),
    }
    outcome = launch(command_line(arguments.launcher, arguments.launcher_flags, hosts, order), hosts, arguments.lease)
    raw_nodes: list[Node] = [
        {"host": host["name"], "report": report, "trouble": trouble}
        for host, report, trouble in zip(hosts, outcome["reports"], outcome["troubles"], strict=True)
    ]
    notes = []
    if len(hosts) < 3 and not any(name.endswith("bandwidth") for name in settings):
        notes.append("the speed was not judged: that needs three nodes to compare, or -p min_bandwidth=GB_PER_S.")
    nodes = [_with_strictness(node, is_strict) for node in raw_nodes]
    code = _exit_code(nodes)
    if arguments.format == "json":
        print_json([node | {"notes": notes} for node in raw_nodes])
    elif arguments.json:
        print_json(_as_json(nodes, code, notes))
    else:
        print("The multi-node diagnostic did not pass." if code else "Successfully ran multi-node diagnostic.")
        _print_table(nodes, code, arguments.verbose)
    for text in notes:
        note(text)
    if code:
        raise Failure(code, _why_not_passed(nodes))


def _with_strictness(node: Node, is_strict: bool) -> Node:
    if not node["report"]:
        return node
    return node | {"report": results.with_strictness(node["report"], is_strict)}


def _why_not_passed(nodes: list[Node]) -> str:
    if faulty := _faulty(nodes):
        return f"the diagnostic found fault with {', '.join(faulty)}"
    return "; ".join(_troubles(nodes)[:3]) or "the test did not run on every GPU"


def _reports(nodes: list[Node]) -> list[types.Diagnostic]:
    return [node["report"] for node in nodes if node["report"]]


def _faulty(nodes: list[Node]) -> list[str]:
    return [node["host"] for node in nodes if node["report"] and _has_failed(node["report"])]


def _has_failed(report: types.Diagnostic) -> bool:
    return any(result["status"] == "fail" for result in report["results"])


def _troubles(nodes: list[Node]) -> list[str]:
    return [f"{node['host']}: {node['trouble']['message']}" for node in nodes if node["trouble"]]


def _exit_code(nodes: list[Node]) -> int:
    codes = [node["trouble"]["code"] for node in nodes if node["trouble"]]
    if _faulty(nodes) or (not codes and all(node["report"] for node in nodes)):
        return results.exit_code(_reports(nodes))
    code = codes[0] if codes else "unreachable"
    return TROUBLE_EXITS.get(code) or exit_for(code)


def _status(nodes: list[Node], code: int) -> str:
    if _faulty(nodes):
        return "Fail"
    return "Not Run" if code else "Pass"


def _metadata(nodes: list[Node], code: int) -> Iterator[Row]:
    reports = _reports(nodes)
    simulated = " (simulated)" if any(report["simulated"] for report in reports) else ""
    yield "MNUBERGEMM Test", [_status(nodes, code) + simulated]
    yield "Hosts Found", [str(len(reports))]
    if faulty := _faulty(nodes):
        yield "Hosts With Errors", [", ".join(faulty)]
    yield "Host List", [", ".join(node["host"] for node in nodes)]
    yield "Total GPUs", [str(sum(len(report["gpus"]) for report in reports))]
    rates = (result["figures"].get("all_reduce_gb_per_s") for report in reports for result in report["results"])
    if slowest := min(filter(None, rates), default=None):
        yield "All-Reduce Bus Bandwidth", [f"{slowest:.1f} GB/s"]


def _print_table(nodes: list[Node], code: int, is_verbose: bool) -> None:
    metadata = list(_metadata(nodes, code))
    details = list[Row]()
    problems = list[Row]()
    for node in nodes:
        if node["trouble"]:
            problems.append((node["host"], [node["trouble"]["message"]]))
        report = node["report"]
        if not report:
            details.append((node["host"], ["Not Run"]))
            continue
        versions = f"report {report['id']}, driver {report['driver_version']}"
        notes = map(results.without_alarm_words, report["notes"])
        details.append((node["host"], [f"{results.summary(report['results'])} ({versions})", *notes]))
        for result in report["results"]:
            rates = pairs(result, "gb_per_s")
            span = f", {min(rates.values()):.1f} to {max(rates.values()):.1f} GB/s" if rates else ""
            lines = [f"GPU{result['gpu']}: {results.WORDS[result['status']]}{span}"]
            if is_verbose:
                lines += [f"with {nodes[other]['host']}: {rate:.1f} GB/s" for other, rate in rates.items()]
            details.append(("", lines))
            for finding in result["findings"]:
                section = details if finding["status"] == "warn" else problems
                section.append((node["host"], [f"GPU{result['gpu']}: {results.sentence(finding)}"]))
    table.print_sections([("Metadata", metadata), ("Host Details", details), ("Error Summary", problems)])


def _as_json(nodes: list[Node], code: int, notes: list[str]) -> documents.Document:
    hosts = []
    entries = []
    for number, node in enumerate(nodes):
        if report := node["report"]:
            hosts.append(_host_entry(number, node["host"], report))
            entries += [documents.of_result(result) | {"host_id": number} for result in report["results"]]
    is_simulated = any(report["simulated"] for report in _reports(nodes))
    metadata = {"num_hosts": len(nodes), "num_entities": len(entries)}
    # A node that dropped out has no GPU to stand for it.
    entries += [
        {"host_id": number, "status": "Not Run"}
        for number, node in enumerate(nodes)
        if node["trouble"] or not node["report"]
    ]
    more = documents.without_empty(simulated=is_simulated, notes=notes)
    return _document(documents.worst_first(entries), _status(nodes, code), metadata | more, hosts, _troubles(nodes))


def _host_entry(number: int, host: str, report: types.Diagnostic) -> documents.Document:
    return {
        "host_id": number,
        "hostname": host,
        "dcgm_version": report["engine_version"],
        "driver_version": report["driver_version"],
        "num_entities": len(report["gpus"]),
        "entities": [{**documents.GPUS, "entity_id": gpu} for gpu in report["gpus"]],
    }


def _document(
    entries: Sequence[object], status: str, metadata: object, hosts: Sequence[object], troubles: list[str]
) -> documents.Document:
    test = {"name": TEST, "status": status, "results": entries}
    return {
        "DCGM Diagnostic": "Multi-Node Diagnostic",
        "metadata": metadata,
        "hosts": hosts,
        "test_categories": [{"category": "Integration", "tests": [test]}],
        "global_errors": troubles,
    }

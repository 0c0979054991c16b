"""Set conditions on GPUs, and what is done when they are violated."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from dcgmi_py import Client
from dcgmi_py.arguments import add_dcgmi_json, add_format, add_group, number, require
from dcgmi_py.exits import Exit, Failure, exiting_with
from dcgmi_py.output import Row, note, note_simulation, print_json, print_titled
from dcgmi_py.text import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dcgmi_py.types import Action, Event, Policy, Threshold

EXAMPLE = "dcgmi_py policy --set --health failure --program drain"

# Each has its flags, its operand if it is a limit, and its label.
CONDITIONS = {
    "double_bit_ecc": ("-e", "--eccerrors", None, "Double-bit ECC errors"),
    "pcie_replays": ("-p", "--pcierrors", None, "PCI errors and replays"),
    "max_retired_pages": ("-M", "--maxpages", "PAGES", "Max retired pages threshold"),
    "max_temperature_c": ("-T", "--maxtemp", "CELSIUS", "Max temperature threshold"),
    "max_power_w": ("-P", "--maxpower", "WATTS", "Max power threshold"),
    "nvlink_errors": ("-n", "--nvlinkerrors", None, "NVLink Errors"),
    "xid": ("-x", "--xiderrors", None, "XID error detected."),
}
SEVERITIES = ("warning", "failure")
XID_CLASSES = ("failure", "warning", "application", "info")
VALUE_LABELS = {
    "double_bit_ecc": "DBE error count",
    "pcie_replays": "PCIe replay count",
    "max_temperature_c": "Temperature",
    "max_power_w": "Power",
    "nvlink_errors": "NVLink Counter value",
}


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("--set", metavar="0,0", nargs="?", const="0,0", help="replace the group's policy; 1,0 also resets the GPU")
    action("--get", action="store_true", help="show the policy")
    action("--reg", action="store_true", help="print violations, their ends and their actions as they happen")
    action("--clear", action="store_true", help="remove the policy")
    action("--test-message", action="store_true", help="send one to each place that the policy notifies")
    add_group(parser)
    add = parser.add_argument
    add("--health", choices=SEVERITIES, help="any incident of at least this severity, also of the node")
    incident = "incidents of a system or a rule, as in system=nvlink,severity=failure or rule=gpu_hot; may repeat"
    add("--incident", metavar="KEY=VALUE", type=_incident, action="append", default=[], help=incident)
    add("--repair-needs-person", action="store_true", default=None, help="a repair has failed, or waits for someone")
    xids = f"only these XIDs, by number or class ({', '.join(XID_CLASSES)}), as in failure,63; may repeat"
    add("--xids", metavar="LIST", type=_xids, action="extend", default=[], help=xids)
    for name, (short, long, operand, label) in CONDITIONS.items():
        kind: dict[str, Any] = {"metavar": operand, "type": number} if operand else {"action": "store_true"}
        add(short, long, dest=name, default=None, help=label.rstrip("."), **kind)
    threshold = "on any numeric field, as in '252>70000' or 'DCGM_FI_DEV_PCIE_LINK_WIDTH<16'; may repeat"
    add("--threshold", metavar="RULE", type=_threshold, action="append", default=[], help=threshold)
    add("--webhook", metavar="URL", action="append", default=[], help="post each violation and its end there")
    notify = "tell people in Slack, Discord, Teams, ntfy or mail. FILE has the secret URLs, one to a line; - asks"
    add("--notify", metavar="FILE", action="append", default=[], help=notify)
    add("--program", metavar="NAME", action="append", default=[], help="run this from the engine's --actions-dir")
    add("--rehearse", action="store_true", help="run the programs for a drill too, with HOSTENGINE_INJECTED=1")
    add("--clear-after", metavar="SECONDS", type=number, default=5, help="how long it must be over (default 5)")
    add("-v", "--verbose", action="store_true", help="with --get: one table for each GPU")
    add_dcgmi_json(parser)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    conditions = _conditions(arguments)
    actions: list[Action] = [{"type": "webhook", "url": url} for url in arguments.webhook]
    require(arguments.set is not None or not arguments.notify, "--notify goes with --set")
    for path in arguments.notify:
        actions += [{"type": "notify", "url": url} for url in _read_urls(path)]
    for name in arguments.program:
        actions.append({"type": "program", "name": name})
        if arguments.rehearse:
            actions[-1]["rehearse"] = True
    require(arguments.program or not arguments.rehearse, "--rehearse goes with --program")
    # dcgmi takes conditions beside --reg, to no effect.
    needs_set = actions or (conditions and not arguments.reg)
    require(arguments.set is not None or not needs_set, "conditions and actions go with --set")
    with exiting_with(detached=Exit.NOT_CONFIGURED):
        if arguments.reg:
            _listen(client, arguments)
        elif arguments.get:
            _show(client, client.policy(arguments.group), arguments)
        elif arguments.test_message:
            _send_test_messages(client, arguments)
        elif arguments.clear:
            client.delete_policy(arguments.group)
            print("Policy successfully set.")
        else:
            if _wants_reset(arguments.set):
                actions.append({"type": "reset"})
            require(conditions, "--set needs a condition, such as --health failure or -T 85")
            policy = client.set_policy(arguments.group, conditions, actions, clear_after_s=arguments.clear_after)
            print(json.dumps(policy, indent=2) if arguments.format == "json" else "Policy successfully set.")
            _note_unarmed(policy)


def _read_urls(path: str) -> list[str]:
    require(
        not re.match(r"\w+:/|mailtos?:", path),
        "--notify takes a file that has the URL, or - to be asked for it: every user can read a command line",
    )
    if path == "-" and sys.stdin.isatty():
        from getpass import getpass

        text = getpass("URL: ")
    else:
        text = read_text(
            "/dev/stdin" if path == "-" else path, partial(Failure, Exit.BAD_PARAMETER), waits_for_pipe=True
        )
    lines = [line.strip() for line in text.splitlines()]
    urls = [line for line in lines if line and not line.startswith("#")]
    require(urls, f"--notify found no URL in {path}")
    return urls


def _send_test_messages(client: Client, arguments: argparse.Namespace) -> None:
    deliveries = client.send_test_messages(arguments.group)
    if not deliveries:
        raise Failure(Exit.NOT_CONFIGURED, f"the policy of group {arguments.group} notifies nobody: see --notify")
    if arguments.format == "json":
        print_json(deliveries)
    else:
        for place, delivery in enumerate(deliveries, 1):
            print(f"{place}: {'' if delivery['sent'] else 'not sent to '}{delivery['detail']}")
    if not all(delivery["sent"] for delivery in deliveries):
        raise Failure(Exit.GENERIC_ERROR, "not every message was sent")


def _conditions(arguments: argparse.Namespace) -> Any:
    given = {name: getattr(arguments, name) for name in ("health", "repair_needs_person", *CONDITIONS)}
    lists = {
        "incidents": arguments.incident,
        "xid_numbers": [each for each in arguments.xids if isinstance(each, int)],
        "xid_classes": [each for each in arguments.xids if isinstance(each, str)],
        "thresholds": arguments.threshold,
    }
    conditions = {name: value for name, value in given.items() if value is not None}
    return conditions | {name: values for name, values in lists.items() if values}


def _incident(text: str) -> dict[str, str]:
    found = {}
    for pair in text.split(","):
        key, _, value = pair.strip().partition("=")
        if key not in ("system", "rule", "severity") or key in found or not value:
            raise argparse.ArgumentTypeError(f"{text!r} is not system=NAME or rule=NAME, with any ,severity=failure")
        found[key] = value
    return found


def _xids(text: str) -> list[int | str]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if word not in XID_CLASSES and not re.fullmatch("[0-9]{1,9}", word):
            raise argparse.ArgumentTypeError(f"{word!r} is neither an XID's number nor one of {', '.join(XID_CLASSES)}")
    return [word if word in XID_CLASSES else int(word) for word in words]


def _threshold(text: str) -> Threshold:
    match = re.fullmatch(r"\s*(\w+)\s*([<>])([^<>]+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD>NUMBER or FIELD<NUMBER, in quotes")
    field = match[1]
    limit = number(match[3])
    return {"field": field, "above": limit} if match[2] == ">" else {"field": field, "below": limit}


def _wants_reset(text: str) -> bool:
    require(re.fullmatch("[01],[0-3]", text), f"--set takes ACTION,VALIDATION as in 0,0, not {text!r}")
    if not text.endswith("0"):
        raise Failure(Exit.NOT_SUPPORTED, "a validation cannot be an action: give 0,0 or 1,0, and run `diag` yourself")
    return text.startswith("1")


def _note_unarmed(policy: Policy) -> None:
    for each in policy["unarmed"]:
        where = each.get("entity", f"GPU {each['gpu']}")
        note(f"{each['condition']} cannot fire on {where}: {each['reason'].replace('_', ' ')}.")


def _show(client: Client, policy: Policy, arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        print_json(policy)
        return
    rows: list[Row] = [
        ("Violation conditions", list(_condition_lines(client, policy["conditions"])) or ["None"]),
        ("Isolation mode", ["Manual"]),
        ("Action on violation", list(map(_action_line, policy["actions"])) or ["None"]),
        ("Validation after action", ["None"]),
        ("Validation failure action", ["None"]),
    ]
    name = client.group(arguments.group)["name"]
    if not arguments.json:
        print("Policy information")
    titles = [name]
    if arguments.verbose and policy["gpus"]:
        titles = [f"GPU ID: {gpu}" for gpu in policy["gpus"]]
    for title in titles:
        print_titled(("Policy Information", title), rows, as_tree=arguments.json)
    _note_unarmed(policy)


def _condition_lines(client: Client, given: Any) -> Iterator[str]:
    if given.get("health"):
        yield f"Health {given['health']}"
    for each in given.get("incidents", ()):
        yield f"Health {each['severity']} of {each.get('system') or each['rule']}"
    if given.get("repair_needs_person"):
        yield "A repair needs a person"
    xids = [*given.get("xid_classes", ()), *given.get("xid_numbers", ())]
    if xids:
        yield f"XID errors - {', '.join(map(str, xids))}"
    for name, (_, _, operand, label) in CONDITIONS.items():
        if name in given:
            yield f"{label} - {given[name]:g}" if operand else label
    for each in given.get("thresholds", ()):
        limit = f"> {each['above']:.15g}" if each["below"] is None else f"< {each['below']:.15g}"
        yield f"{client.field(each['field'])['name']} {limit}"


def _action_line(action: Action) -> str:
    if action["type"] == "reset":
        return "Reset GPU"
    if action.get("rehearse"):
        return f"Program {action['name']} (also for drills)"
    return f"{action['type'].title()} {action.get('name') or action.get('url') or '(needs the token)'}"


def _listen(client: Client, arguments: argparse.Namespace) -> None:
    """Group 0 shows the events of every policy. Another shows its own, and those on any of its GPUs."""
    group = client.group(arguments.group)
    past = client.events()
    if not (client.policy(group["id"])["conditions"] or client.policy(0)["conditions"]):
        note(f"group {group['id']} has no policy.")
    note_simulation(client)
    if arguments.format == "text":
        print("Listening for violations.", flush=True)
    with closing(client.stream_events(since=past[-1]["seq"])) as events:
        for event in events:
            is_for_group = group["id"] in (0, event["data"].get("group"))
            is_on_member = event["data"].get("entity", f"gpu:{event['gpu']}") in group["entities"]
            if event["kind"].startswith("policy_") and (is_for_group or is_on_member):
                print(json.dumps(event) if arguments.format == "json" else "\n".join(_event_lines(event)), flush=True)


def _event_lines(event: Event) -> Iterator[str]:
    yield f"Timestamp: {time.ctime(event['time'])}"
    yield f"{event['message']}."
    if event["kind"] == "policy_violation":
        condition = str(event["data"]["condition"])
        value = event["data"]["value"]
        label = VALUE_LABELS.get(condition, "Value")
        line = f"XID error {value} detected." if condition == "xid" else f"{label}: {value}"
        if "incident" in event["data"]:
            line = f"Incident: {event['data']['incident']}"
        elif "repair" in event["data"]:
            line = f"Repair: {event['data']['repair']}"
        yield f"{line} (injected)" if event["data"]["injected"] else line

"""List, explain, approve or cancel the node's repairs."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, require, whole_number
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import print_columns, print_json, timestamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Repair

EXAMPLE = "dcgmi_py repair explain"

_APPROVAL = "`dcgmi_py repair approve {id}` lets it go on"
_NEXT_STEPS = {
    "breaker": f"It goes on by itself once fewer nodes are out. {_APPROVAL} now.",
    "limit": f"Look for what keeps breaking. {_APPROVAL}.",
    "operator": f"It goes on by itself once that drain has ended. {_APPROVAL} now, and leaves that drain.",
    "level": "Apply the remedy by hand, or raise --repair. The node is then tested and returned by itself.",
    "service": "Once the fault is mended or acknowledged, the node is tested and returned by itself.",
}
_AFTER_END = (
    "It still keeps {what} out. `dcgmi_py repair approve {id}` repairs and tests again, "
    "and `dcgmi_py repair cancel {id} --resume` gives up without a test."
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "explain", "approve", "cancel"), default="list", help="default list")
    add("id", nargs="?", type=whole_number, metavar="ID", help="the repair; explain takes the latest without it")
    add("--resume", action="store_true", help="with cancel: also return the node to the scheduler, untested")
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    action = arguments.action
    require(action == "cancel" or not arguments.resume, "--resume goes with cancel")
    require(action in ("list", "explain") or arguments.id is not None, f"{action} needs the repair's id")
    require(action != "list" or arguments.id is None, "list takes no id: use explain")
    if action == "list":
        _list(client.repairs(), arguments.format)
        return
    if action == "approve":
        repair = client.approve_repair(arguments.id)
    elif action == "cancel":
        repair = client.cancel_repair(arguments.id, resume=arguments.resume)
    else:
        repair = _latest(client) if arguments.id is None else client.repair(arguments.id)
    if arguments.format == "json":
        print_json(repair)
    else:
        _explain(repair)


def _latest(client: Client) -> Repair:
    repairs = client.repairs()
    if not repairs:
        raise Failure(Exit.NO_DATA, "there has been no repair")
    return repairs[-1]


def _list(repairs: list[Repair], form: str) -> None:
    if form == "json":
        print_json(repairs)
    elif not repairs:
        print("There has been no repair.")
    else:
        print_columns([["ID", "Started", "State", "Step", "For"], *map(_row, repairs)])


def _row(repair: Repair) -> list[str]:
    step = repair["steps"][-1]["name"] if repair["ended"] is None else ""
    return [str(repair["id"]), timestamp(repair["started"]), _state(repair), step, repair["summary"]]


def _state(repair: Repair) -> str:
    if repair["dry_run"]:
        return "dry run"
    if repair["needs_person"]:
        return f"waiting ({repair['needs_person']})"
    is_left_out = repair["ended"] is not None and (repair["holds_node"] or repair["isolated_gpus"])
    return f"{repair['state']}, still out" if is_left_out else repair["state"]


def _explain(repair: Repair) -> None:
    reason = f": {repair['reason']}" if repair["reason"] else ""
    print(f"Repair {repair['id']}, {_state(repair)}{reason}\n")
    incidents = [[each["id"], each["remedy"], each["message"]] for each in repair["incidents"]]
    print_columns([["Incident", "Remedy", "What"], *incidents])
    print()
    steps = [[timestamp(each["started"]), each["name"], each["state"], each["note"]] for each in repair["steps"]]
    print_columns([["Started", "Step", "State", "Note"], *steps])
    if repair["needs_person"]:
        print(f"\n{_NEXT_STEPS[repair['needs_person']].format(id=repair['id'])}")
    elif repair["ended"] is not None and (repair["holds_node"] or repair["isolated_gpus"]):
        what = "the node" if repair["holds_node"] else ", ".join(repair["isolated_gpus"])
        print(f"\n{_AFTER_END.format(id=repair['id'], what=what)}")

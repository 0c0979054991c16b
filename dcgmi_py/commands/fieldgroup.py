"""Manage named lists of fields."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_dcgmi_json, add_format, comma_list, require, whole_number
from dcgmi_py.exits import Exit, exiting_with
from dcgmi_py.output import Row, counted, in_lines, print_json, print_table, print_tree, tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import FieldGroup

EXAMPLE = "dcgmi_py fieldgroup -c heat -f 150,140"


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("-l", "--list", action="store_true", help="list the field groups")
    action("-c", "--create", metavar="NAME", help="create a field group of the fields in -f")
    action("-i", "--info", action="store_true", help="show the field group in -g")
    action("-d", "--delete", action="store_true", help="delete the field group in -g")
    parser.add_argument("-f", "--fieldids", metavar="FIELDS", type=comma_list, help="ids or names, as in 150,155")
    parser.add_argument("-g", "--fieldgroup", metavar="ID", type=whole_number, help="the field group for -i or -d")
    add_dcgmi_json(parser)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    require((arguments.create is None) == (arguments.fieldids is None), "-c and -f go together")
    needs_id = arguments.info or arguments.delete
    require(needs_id == (arguments.fieldgroup is not None), "-i and -d need -g ID, and only they take it")
    with exiting_with(duplicate=Exit.DUPLICATE_KEY, unknown_field_group=Exit.NO_DATA):
        if arguments.delete:
            client.delete_field_group(arguments.fieldgroup)
            print(f"Successfully removed field group {arguments.fieldgroup}")
        elif arguments.list:
            _list(client.field_groups(), arguments)
        elif arguments.info:
            _show(client.field_group(arguments.fieldgroup), arguments)
        else:
            group = client.create_field_group(arguments.create, arguments.fieldids)
            if arguments.format == "json":
                print_json(group)
            else:
                print(f'Successfully created field group "{group["name"]}" with a field group ID of {group["id"]}')


def _list(groups: list[FieldGroup], arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        print_json(groups)
        return
    print(f"{counted(len(groups), 'field group')} found.")
    for group in groups:
        _show(group, arguments)


def _show(group: FieldGroup, arguments: argparse.Namespace) -> None:
    ids = in_lines([str(field) for field in group["fields"]], per_line=10)
    rows: list[Row] = [("ID", [str(group["id"])]), ("Name", [group["name"]]), ("Field IDs", ids)]
    if arguments.format == "json":
        print_json(group)
    elif arguments.json:
        print_tree(["FIELD GROUPS"], tree(rows))
    else:
        print_table(("FIELD GROUPS", ""), [rows])

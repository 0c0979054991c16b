"""Arguments that several commands share."""

import argparse

from dcgmi_py.exits import Exit, Failure


def add_format(parser: argparse.ArgumentParser, *more: str) -> None:
    help = "json gives the REST API's own typed JSON"
    parser.add_argument("--format", choices=["text", "json", *more], default="text", help=help)


def add_dcgmi_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--json", action="store_true", help="the table as dcgmi's JSON, all in strings")


def comma_list(text: str) -> list[str]:
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise argparse.ArgumentTypeError("the list is empty")
    return items


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(Exit.BAD_USAGE, message)

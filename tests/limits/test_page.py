"""docs/limits.md has the code's numbers. A row's comment names the constant of each number in its second cell."""

import re
from importlib import import_module

import pytest

from hostengine.core import limits
from hostengine.options import parse
from tests.harness import PROJECT

UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "MB": 10**6, "hour": 3600, "day": 86_400}
PAGE = (PROJECT / "docs/limits.md").read_text()
ROWS = re.findall(r"^\|.*\| (.*) \|.* <!-- (.*) --> \|$", PAGE, re.M)
FLAGS = re.findall(r"^\| `(--[\w-]+)` \| (\S+ to \S+) \|$", PAGE, re.M)


def stated(cell):
    found = re.findall(rf"([0-9][0-9,.]*) ?({'|'.join(filter(None, UNITS))})?", cell)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


def constant(name):
    module, _, attribute = name.rpartition(".")
    value = getattr(import_module(module if module.startswith("dcgmi_py") else f"hostengine.{module}"), attribute)
    return value * UNITS["MB"] if attribute.endswith("_MB") else value


@pytest.mark.parametrize(("cell", "names"), ROWS, ids=[names.split()[0] for _, names in ROWS])
def test_a_row_has_the_numbers_of_its_constants(cell, names):
    assert stated(cell) == [constant(name) for name in names.split()]


def test_each_limit_on_clients_has_a_row():
    listed = {name for _, names in ROWS for name in names.split()}
    assert {f"core.limits.{name}" for name in vars(limits) if name.isupper()} - listed == set()


@pytest.mark.parametrize(("flag", "cell"), FLAGS)
def test_a_flag_takes_its_range_and_no_more(capsys, flag, cell):
    low, high = map(int, stated(cell))
    for value in (low, high):
        parse([f"{flag}={value}"])
    for value in (low - 1, high + 1):
        with pytest.raises(SystemExit):
            parse([f"{flag}={value}"])
        assert f"{low} to {high}" in capsys.readouterr().err

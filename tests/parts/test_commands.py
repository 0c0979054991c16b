"""How dcgmi_py finds its commands."""

import re
import sys
from importlib import import_module

import pytest

from dcgmi_py.commands import COMMANDS, summary_of
from dcgmi_py.exits import Exit
from tests.harness import command, free_address, run

LIST_MODULES = "import atexit, sys, dcgmi_py.main; atexit.register(lambda: print(*sys.modules)); dcgmi_py.main.main()"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_summary_is_the_first_line_of_the_docstring(name):
    first_line = import_module(f"dcgmi_py.commands.{name}").__doc__.splitlines()[0]
    assert f"{summary_of(name)}.".lower() == first_line.lower()


@pytest.mark.parametrize(("words", "loaded"), [(["--help"], []), (["group", "--help"], ["group"])])
def test_only_the_chosen_command_is_imported(words, loaded):
    assert re.findall(r"dcgmi_py\.commands\.(\w+)", run([sys.executable, "-c", LIST_MODULES, *words]).stdout) == loaded


def test_a_request_loads_nothing_that_only_help_or_another_kind_of_host_needs():
    words = ["discovery", "-l", "--host", free_address()]
    loaded = run([sys.executable, "-c", LIST_MODULES, *words], exits=Exit.UNREACHABLE).stdout.split()
    assert {"shutil", "encodings.idna", "typing", "subprocess"}.isdisjoint(loaded)


def test_help_is_as_wide_as_the_terminal():
    def width(columns):
        return max(map(len, run([command("dcgmi_py"), "group", "-h"], env={"COLUMNS": columns}).stdout.splitlines()))

    assert width("70") <= 70 < 100 < width("200")


def test_a_command_that_asks_no_engine_takes_the_connection_flags_and_does_not_offer_them():
    assert "--token-file" in run([command("dcgmi_py"), "group", "--help"]).stdout
    assert "connection" not in run([command("dcgmi_py"), "completion", "--help"]).stdout


def test_the_help_keeps_each_name_apart_from_its_summary():
    names = re.findall(r"^  (\w+) ", run([command("dcgmi_py"), "--help"]).stdout, re.M)
    assert names == list(COMMANDS)

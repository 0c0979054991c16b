"""The names of all commands that DCGM has, whether they are served or not."""

import csv
from importlib.resources import files

_TABLE = files("hostengine.dcgm").joinpath("commands.csv").read_text()

NAMES = {(int(row["module"]), int(row["subcommand"])): row["name"] for row in csv.DictReader(_TABLE.splitlines())}

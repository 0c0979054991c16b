"""Inputs that would exhaust a careless reader. Each puts itself at a path, for the length of a `with`."""

import os
import subprocess
from contextlib import contextmanager


@contextmanager
def gigabyte(path):
    with path.open("wb") as file:
        file.truncate(2**30)
    yield


@contextmanager
def silent_pipe(path):
    os.mkfifo(path)
    yield


@contextmanager
def endless_pipe(path):
    os.mkfifo(path)
    both_ends = os.open(path, os.O_RDWR)
    with subprocess.Popen(["yes"], stdout=both_ends) as writer:
        os.close(both_ends)
        try:
            yield
        finally:
            writer.kill()


@contextmanager
def endless_program(path):
    path.write_text("#!/bin/sh\nexec yes\n")
    path.chmod(0o755)
    yield


def _written(text):
    @contextmanager
    def write(path):
        path.write_text(text)
        yield

    return write


def _levels(first, line, count=30):
    return first + "".join(line.format(this=level + 1, last=level) for level in range(count))


nested_aliases = _written(_levels("a0: &a0 [x]\n", "a{this}: &a{this} [*a{last}, *a{last}, *a{last}]\n"))
nested_merges = _written(_levels("a0: &a0 {k0: x}\n", "a{this}: &a{this} {{<<: *a{last}, k{this}: x}}\n", 10_000))
aliased_text = _written(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 50_000}]\n")
deep_yaml = _written("a: " + "[" * 100_000)
deep_json = _written("[" * 100_000)
nested_variables = _written(_levels("A0=x\n", "A{this}=$A{last}$A{last}\n", 20) + "B=${A20}x\n" * 50_000)
xml_entities = _written(
    _levels('<!DOCTYPE x [<!ENTITY e0 "x">', '<!ENTITY e{this} "&e{last};&e{last};">')
    + "]><nvidia_smi_log>&e30;</nvidia_smi_log>"
)
deep_xml = _written(f"<nvidia_smi_log>{'<a>' * 500_000}{'</a>' * 500_000}</nvidia_smi_log>")

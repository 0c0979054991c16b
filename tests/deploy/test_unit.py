"""The unit allows what the engine needs. tests/qemu shows that these lines are enough under systemd."""

import re

from tests.harness import PROJECT

UNIT = (PROJECT / "deploy/systemd/hostengine.service").read_text()


def values(key):
    return " ".join(re.findall(f"^{key}=(.*)", UNIT, re.MULTILINE)).split()


def test_chroot_is_allowed_after_its_group_is_denied():
    calls = values("SystemCallFilter")
    assert calls.index("chroot") > calls.index("@mount")

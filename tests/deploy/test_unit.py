"""The unit allows what the engine needs. tests/qemu shows that these lines are enough under systemd."""

import re
from pathlib import Path

from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from tests.harness import PROJECT

UNIT = (PROJECT / "deploy/systemd/hostengine.service").read_text()


def values(key):
    return " ".join(re.findall(f"^{key}=(.*)", UNIT, re.MULTILINE)).split()


def test_the_default_file_that_asks_for_a_reboot_is_writable():
    assert str(Path(KubernetesSettings().reboot_sentinel).parent) in values("ReadWritePaths")


def test_chroot_is_allowed_after_its_group_is_denied():
    calls = values("SystemCallFilter")
    assert calls.index("chroot") > calls.index("@mount")

import os
import subprocess
import sys
from ctypes.util import find_library

import pytest

from tests.chaos.actions import KINDS
from tests.chaos.clock import LIBFAKETIME
from tests.harness import PROJECT, can_unshare


@pytest.mark.skipif(not can_unshare("-rnm"), reason="needs private network and mount namespaces")
@pytest.mark.skipif(
    not (LIBFAKETIME and find_library("udev")) and not os.environ.get("CI"), reason="needs libfaketime and libudev"
)
def test_each_kind_of_harm_once(tmp_path):
    words = [sys.executable, "-m", "tests.chaos", "--seed", "1", "--actions", str(len(KINDS))]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(words, cwd=PROJECT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [kind for kind in KINDS if f" 1  {kind}\n" not in done.stdout] == []

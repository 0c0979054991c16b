"""Types a guide's commands as they stand, as an admin who is not root.

An `sh` block runs once, and must succeed. A command of a `console` block only reads, and is repeated until it prints
each line that stands below it. There `...` is any text, and the width of a space does not count.
"""

import re
import subprocess

from tests.guides.host import ADMIN, as_user
from tests.harness import PROJECT, until


class Reader:
    def __init__(self, name, typed="", after_block=lambda: None):
        self._page = (PROJECT / "docs/guides" / name).read_text()
        self._typed = typed
        self._after_block = after_block
        self._functions = "".join(re.findall(r"^\w+\(\) \{\n.*?^}\n", self._page, re.M | re.S))

    def follow(self, *steps):
        for step in steps:
            (text,) = re.findall(rf"^## {step}\. .*?(?=^## |\Z)", self._page, re.M | re.S)
            for kind, block in re.findall(r"^```(sh|console)\n(.*?)^```", text, re.M | re.S):
                if kind == "sh":
                    self._run(block)
                    self._after_block()
                else:
                    for example in re.split(r"^\$ ", block, flags=re.M)[1:]:
                        self._wait_for(*example.splitlines())

    def _run(self, block):
        code, output = self._shell(block)
        print(block, output, sep="")
        assert code == 0

    def _wait_for(self, line, *expected):
        output = ""

        def lacking():
            nonlocal output
            output = self._shell(line)[1]
            return [each for each in expected if not any(matches(each, seen) for seen in output.splitlines())]

        try:
            until(lacking, [], seconds=90, pause_s=1)
        finally:
            print(line, output, sep="\n")

    def _shell(self, text):
        words = [*as_user(ADMIN), "bash", "-eo", "pipefail", "-c", self._functions + text]
        streams = {"input": self._typed, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(words, cwd=PROJECT, text=True, **streams)
        return done.returncode, done.stdout


def matches(expected, seen):
    pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("...")))
    return re.fullmatch(pattern, " ".join(seen.split()))

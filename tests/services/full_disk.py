"""Records on a file system that is really full, and prints what outlasts a restart. It runs under `unshare -rm`."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from hostengine.modules.recorder.archive import Archive
from hostengine.modules.recorder.files import Files
from hostengine.modules.recorder.recording import Snapshot
from tests.harness import run


def record(archive, severities):
    for number, severity in severities.items():
        heading = {"entry": {"id": number, "injected": False, "severity": severity, "state": "complete"}, "keys": []}
        archive.put(heading, Snapshot(heading, lambda: {"noise": os.urandom(50_000).hex()}))
    asyncio.run(archive.save())


def main(disk):
    run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk])
    files = Files(disk / "recordings")
    archive = Archive(files, lambda trouble: None)
    record(archive, {1: "failure", 2: "warning", 3: "warning", 4: "warning"})
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**21))
    record(archive, {5: "failure", 6: "failure", 7: "warning"})
    waiting = [number for number in archive.headings if archive.entry(number)["error"]]
    print(json.dumps({"stored": list(Archive(files, print).headings), "waiting": waiting}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A state folder that can run out of room."""

import errno
import os

from hostengine.sim.machine import Machine
from tests.harness import run

MEBIBYTES = 16  # A full journal takes about 3.


class SmallDisk:
    def __init__(self, engine, models):
        """The simulated machine lives under the state folder, and is mounted there from a disk that keeps its room."""
        self._folder, self._filler = engine.state_dir, engine.state_dir / "filler"
        root, elsewhere = self._folder / "simulated" / engine.preset / "host", self._folder.with_name("host")
        Machine.build(elsewhere, models)
        self._folder.mkdir()
        run(["mount", "-t", "tmpfs", "-o", f"size={MEBIBYTES}m,mode=700", "none", self._folder])
        root.mkdir(parents=True)
        run(["mount", "--bind", elsewhere, root])

    @property
    def is_full(self):
        return self._filler.exists()

    def fill(self, spare_bytes):
        """With a little to spare, a write fails halfway."""
        try:
            self._filler.write_bytes(bytes((MEBIBYTES + 1) * 2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        os.truncate(self._filler, self._filler.stat().st_size - spare_bytes)

    def free(self):
        self._filler.unlink(missing_ok=True)

    def unmount(self):
        run(["umount", "--lazy", self._folder])

"""A wall clock that only the engine and its children see."""

import os
from pathlib import Path

LIBFAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


class FakeClock:
    def __init__(self, folder):
        self._file = folder / "clock"
        self.offset_s = 0
        self.jump(0)

    @property
    def environment(self):
        paths = (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
        return os.environ | {
            "LD_PRELOAD": str(LIBFAKETIME),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # It distorts timed waits, and so starves threads of the GIL.
            "NO_FAKE_STAT": "1",  # Setting a real clock leaves the times of files as they are.
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }

    def jump(self, seconds):
        self.offset_s += seconds
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{self.offset_s:+d}\n")
        draft.replace(self._file)

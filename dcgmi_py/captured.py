"""Runs a program for its output, within limits on its size and its time. The engine and the client share this file."""

import errno
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, CompletedProcess, Popen, TimeoutExpired

from dcgmi_py.bounded import read_to_end, size_text

END_S = 1
OUTPUT_BYTES = 16 * 2**20
TOO_MUCH = f"its output is over the limit of {size_text(OUTPUT_BYTES)}"


def run(
    words: Sequence[str | Path],
    timeout_s: float,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    joins_errors: bool = False,
) -> CompletedProcess[str]:
    """Raises OSError, which is a TimeoutError if the program is late."""
    deadline = time.monotonic() + timeout_s
    process = Popen(words, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT if joins_errors else PIPE, env=env, cwd=cwd)
    pipes = [pipe for pipe in (process.stdout, process.stderr) if pipe]
    try:
        outputs = read_to_end([pipe.fileno() for pipe in pipes], OUTPUT_BYTES, timeout_s)
        if any(len(output) > OUTPUT_BYTES for output in outputs):
            raise OSError(errno.EFBIG, TOO_MUCH)
        code = process.wait(deadline - time.monotonic())
    except (TimeoutError, TimeoutExpired):
        raise TimeoutError(f"{words[0]} did not answer within {timeout_s:g} s") from None
    finally:
        for pipe in pipes:
            pipe.close()
        _end(process)
    return CompletedProcess(words, code, *(output.decode(errors="replace") for output in outputs))


def _end(process: Popen[bytes]) -> None:
    process.kill()
    with suppress(TimeoutExpired):  # One that is stuck in the kernel outlives this.
        process.wait(END_S)

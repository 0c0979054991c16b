"""Reads a file or a pipe within limits on its size and its time. The engine and the client share this file."""

import os
import select
import stat
import time

FILE_BYTES = 2**20
PIPE_S = 10
CHUNK_BYTES = 65_536


def read_bytes(
    path: str | os.PathLike[str], limit: int = FILE_BYTES, *, waits_for_pipe: bool = False, follows_link: bool = True
) -> bytes:
    """Raises OSError, or ValueError with a message that names the file."""
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # Opening a pipe would otherwise wait for its writer.
    if not follows_link:
        flags |= os.O_NOFOLLOW
    file = os.open(path, flags)
    try:
        mode = os.fstat(file).st_mode
        if not (waits_for_pipe or stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ValueError(f"{path} is not an ordinary file")
        (data,) = read_to_end([file], limit, None if os.isatty(file) else PIPE_S)  # A person may be typing.
    except TimeoutError:
        raise ValueError(f"{path} did not end within {PIPE_S:g} s: save its content to a file first") from None
    finally:
        os.close(file)
    if len(data) > limit:
        raise ValueError(f"{path} is over the limit of {size_text(limit)}")
    return data


def read_to_end(files: list[int], limit: int, timeout_s: float | None) -> list[bytes]:
    """It stops early once one of them has given more than `limit` bytes. Raises TimeoutError."""
    started = time.monotonic()
    contents = {file: bytearray() for file in files}
    unfinished = set(files)
    poller = select.poll()
    for file in files:
        poller.register(file, select.POLLIN)
    while unfinished and all(len(content) <= limit for content in contents.values()):
        wait_ms = None if timeout_s is None else 1000 * max(started + timeout_s - time.monotonic(), 0)
        ready = poller.poll(wait_ms)
        if not ready:
            raise TimeoutError
        for file, _ in ready:
            chunk = os.read(file, CHUNK_BYTES)
            contents[file] += chunk
            if not chunk:
                poller.unregister(file)
                unfinished.remove(file)
    return [bytes(content) for content in contents.values()]


def size_text(size: int) -> str:
    return f"{size // 1024} KiB" if size % 2**20 else f"{size // 2**20} MiB"

"""The files that the hooks write as root: the GPUs' labels, the jobs' reports and their own log."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

MAX_LINKS = 40
LABEL_BYTES = 16 * 1024  # The engine takes no longer file, so a hook starts such a one anew.

# From linux/posix_acl.h and posix_acl_xattr.h.
ACL_VERSION = 2
ACL_USER_OBJ, ACL_USER, ACL_GROUP_OBJ, ACL_MASK, ACL_OTHER = 0x01, 0x02, 0x04, 0x10, 0x20
ACL_READ = 4
NO_ID = 2**32 - 1


def add_label(folder: str, job: str, uuids: Iterable[str]) -> None:
    with _locked(folder) as opened:
        for uuid in uuids:
            others = [other for other in _jobs_in(opened, uuid) if other != job]
            _write_jobs(opened, uuid, [*others, job])


def remove_label(folder: str, job: str) -> None:
    if not os.path.isdir(folder):
        return
    with _locked(folder) as opened:
        for name in os.listdir(opened):
            jobs = _jobs_in(opened, name) if name.startswith("GPU-") else []
            if job in jobs:
                _write_jobs(opened, name, [other for other in jobs if other != job])


def labelled_jobs(folder: str) -> set[str]:
    if not os.path.isdir(folder):
        return set()
    with _locked(folder) as opened:
        return {job for name in os.listdir(opened) if name.startswith("GPU-") for job in _jobs_in(opened, name)}


def note_record(reports: str, node: str, job: str) -> None:
    """Unlike the label, this outlasts a boot."""
    with _opened(reports, 0o711), _opened(_records(reports, node), 0o700) as opened:
        _replace(opened, job, "", 0o600)


def noted_records(reports: str, node: str) -> set[str]:
    if not os.path.isdir(_records(reports, node)):
        return set()
    with _opened(_records(reports, node), 0o700) as opened:
        return {name for name in os.listdir(opened) if not name.startswith(".")}


def forget_record(reports: str, node: str, job: str) -> None:
    with _opened(_records(reports, node), 0o700) as opened, suppress(FileNotFoundError):
        os.unlink(job, dir_fd=opened)


def _records(reports: str, node: str) -> str:
    """Nodes may share the reports' folder."""
    return os.path.join(reports, f".recorded-{node}")


def write_report(folder: str, job: str, text: str, uid: int | None) -> None:
    """Only this user and root can read it. It stays root's, since an owner could make it writable."""
    with _opened(folder, 0o711) as opened:
        if stat.S_IMODE(os.fstat(opened).st_mode) == 0o700:  # As earlier epilogs made it.
            os.fchmod(opened, 0o711)
        _replace(opened, f"{job}.txt", text, 0o400, uid)


def append(path: str, line: str) -> None:
    folder, name = os.path.split(path)
    with _opened(folder, 0o755) as opened:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, 0o644, dir_fd=opened), "a", encoding="utf-8", errors="replace") as file:
            file.write(line)


@contextmanager
def _locked(folder: str) -> Iterator[int]:
    with _opened(folder, 0o755) as opened:
        # Whoever can open the lock can hold it, and with it every job's start.
        lock = os.open(".hooks.lock", os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=opened)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield opened
        finally:
            os.close(lock)


def _jobs_in(folder: int, name: str) -> list[str]:
    try:
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP):
            return []
        raise
    with open(file, encoding="utf-8", errors="replace") as text:
        jobs = text.read(LABEL_BYTES + 1)
    return jobs.splitlines() if len(jobs) <= LABEL_BYTES else []


def _write_jobs(folder: int, name: str, jobs: list[str]) -> None:
    _replace(folder, name, "".join(f"{job}\n" for job in jobs), 0o644)


def _replace(folder: int, name: str, text: str, mode: int, uid: int | None = None) -> None:
    """A rename replaces a link of that name, where a write would follow it."""
    temporary = f".new-{os.urandom(8).hex()}"
    file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(file, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fchmod(file, mode)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            if uid is not None:  # Last, so that a file server which refuses it still keeps the file for root.
                os.setxattr(file, "system.posix_acl_access", _readable_by(uid))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


def _readable_by(uid: int) -> bytes:
    entries = [
        (ACL_USER_OBJ, ACL_READ, NO_ID),
        (ACL_USER, ACL_READ, uid),
        (ACL_GROUP_OBJ, 0, NO_ID),
        (ACL_MASK, ACL_READ, NO_ID),
        (ACL_OTHER, 0, NO_ID),
    ]
    return struct.pack("<I", ACL_VERSION) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


@contextmanager
def _opened(path: str, mode: int) -> Iterator[int]:
    """Makes the folder if need be. It goes part by part, so that it follows no link that another user has made."""
    remaining = os.path.abspath(path).split("/")
    folder = os.open("/", os.O_DIRECTORY)
    links = 0
    try:
        while remaining:
            part = remaining.pop(0)
            if not part:
                continue
            target = _trusted_link(folder, part, path)
            if target:
                links += 1
                if links > MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                remaining = target.split("/") + remaining
                part = "/" if target.startswith("/") else "."
            inner = _enter(folder, part, 0o755 if any(remaining) else mode)
            os.close(folder)
            folder = inner
        yield folder
    finally:
        os.close(folder)


def _trusted_link(folder: int, name: str, path: str) -> str | None:
    """Its target, or None if it is no link."""
    try:
        entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(entry)
        if not stat.S_ISLNK(status.st_mode):
            return None
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(errno.EACCES, f"{name} is a link of the user {status.st_uid}", path)
        return os.readlink("", dir_fd=entry)
    finally:
        os.close(entry)


def _enter(folder: int, name: str, mode: int) -> int:
    with suppress(FileExistsError):
        os.mkdir(name, mode, dir_fd=folder)
    return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)

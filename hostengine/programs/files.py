"""Which files may be run."""

import codecs
import os
import re
import stat
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class UnusableProgram(Exception):
    """The message says why."""


def find(folder: Path, name: str, *, needs_interpreter: bool = True) -> Path:
    """The program's real path, if it can run and nobody but the administrator can have changed it.

    needs_interpreter: turn this off if it will run among other files than those that this process sees.
    """
    try:
        path = (folder / name).resolve(strict=True)
        real_folder = folder.resolve()
        for part in {path, *path.parents, real_folder, *real_folder.parents, *folder.parents}:
            _require_safe_permissions(part, may_be_sticky=part not in (path, path.parent, real_folder))
        if not path.is_file() or not os.access(path, os.X_OK):
            raise UnusableProgram(f"{folder / name} is not an executable file")
        with path.open("rb") as file:
            start = file.readline(256)
    except (OSError, RuntimeError) as error:
        raise UnusableProgram(f"cannot use {folder / name}: {getattr(error, 'strerror', error)}") from None
    if start.startswith(codecs.BOM_UTF8):
        raise UnusableProgram(f"{folder / name} starts with a byte order mark: save it without one")
    interpreter = re.match(rb"#![ \t]*([^ \t\n\0]+)", start)
    if interpreter and start.endswith(b"\r\n"):
        raise UnusableProgram(f"{folder / name} has Windows line ends")
    is_binary = start.startswith(b"\x7fELF")
    is_script = interpreter is not None and (not needs_interpreter or os.access(interpreter[1], os.X_OK))
    if not (is_binary or is_script):
        raise UnusableProgram(f"{folder / name} must be a binary, or start with #! and an interpreter that exists")
    return path


def _require_safe_permissions(path: Path, may_be_sticky: bool) -> None:
    """In a sticky folder, such as /tmp, others can add files but replace none."""
    status = path.stat()
    others_can_write = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    if may_be_sticky and status.st_mode & stat.S_ISVTX:
        others_can_write = False
    if (others_can_write and not _is_config_map(path)) or status.st_uid not in (0, os.geteuid()):
        raise UnusableProgram(f"{path} must belong to root or the engine's user, and be writable by its owner alone")


def _is_config_map(folder: Path) -> bool:
    """The kubelet gives such a volume the mode 777, but mounts it read-only, and hides it on the host."""
    data = folder / "..data"
    if not data.is_symlink() or data.lstat().st_uid != 0:
        return False
    return folder.is_mount() and bool(os.statvfs(folder).f_flag & os.ST_RDONLY)

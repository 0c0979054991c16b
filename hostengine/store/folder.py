"""Claims the state folder for one engine."""

import fcntl
import os
import secrets
from pathlib import Path

from dcgmi_py.locations import read_token
from hostengine.store import StoreError

MIN_TOKEN_LENGTH = 16


def claim(folder: Path) -> str:
    """Lock the folder for the rest of this process's life, and return its token."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The folder itself is locked, so nothing is written first, and there is no lock file to delete by mistake.
        fcntl.flock(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return _token(folder / "token")
    except BlockingIOError:
        raise StoreError(f"another engine is using {folder}: stop it, or give this one its own --state-dir") from None
    except OSError as error:
        advice = "run as root, or give" if isinstance(error, PermissionError) else "mend that, or give"
        raise StoreError(f"cannot use the state folder {folder}: {error}: {advice} another --state-dir") from None


def _token(path: Path) -> str:
    """The token is kept across restarts, unless someone else could have read or planted it."""
    if path.exists() and (status := path.lstat()).st_uid == os.geteuid() and not status.st_mode & 0o077:
        try:
            token = read_token(str(path))
        except ValueError as error:
            raise StoreError(f"{error}: delete the file to get a new token") from None
        if len(token) < MIN_TOKEN_LENGTH:
            raise StoreError(f"the token in {path} is under {MIN_TOKEN_LENGTH} characters: delete it to get a new one")
        return token

    token, draft = secrets.token_urlsafe(32), path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{token}\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    return token

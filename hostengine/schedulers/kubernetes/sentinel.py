"""The file whose existence makes kured reboot the node. Package managers write the same one."""

from contextlib import suppress
from pathlib import Path

from hostengine.schedulers.scheduler import SchedulerError

PREFIX = b"hostengine: "


def create(path: Path, reason: str) -> None:
    """One that is there already has the same effect, and stays its writer's."""
    draft = path.with_name(f".{path.name}.hostengine")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(PREFIX + reason.encode(errors="replace") + b"\n")
        with suppress(FileExistsError):
            path.hardlink_to(draft)  # So it is never there without the text that shows it to be ours.
        draft.unlink()
    except OSError as error:
        raise SchedulerError(f"cannot ask kured for a reboot: cannot write {path}: {error.strerror}") from None


def remove(path: Path) -> None:
    try:
        with path.open("rb") as file:
            is_ours = file.read(len(PREFIX)) == PREFIX
        # Debian's packages only touch the file, and add their names to this one.
        is_wanted_by_packages = path.with_name(f"{path.name}.pkgs").exists()
        if is_ours and not is_wanted_by_packages:
            path.unlink()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SchedulerError(f"cannot take back the reboot: cannot remove {path}: {error.strerror}") from None

"""The settings that a detach makes the engine forget, as commands that restore them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import ConfigTarget, Settings

COMPUTE_MODES = ("default", "prohibited", "exclusive_process")


def restoring(targets: Iterable[ConfigTarget], host: str | None) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for each in targets:
        alike.setdefault(_flags(each["target"]), []).append(str(each["uuid"]))
    where = f" --host {shlex.quote(host)}" if host else ""
    for flags, uuids in alike.items():
        command = f"dcgmi_py config{where} --set {flags} -i {','.join(uuids)}"
        yield f"These settings are forgotten. To restore them:\n  {command}"


def _flags(target: Settings) -> str:
    mode, ecc, watts = target.get("compute_mode"), target.get("ecc_mode"), target.get("power_limit_w")
    values = {
        "-P": watts and f"{watts:g}",
        "-a": ",".join(map(str, target.get("application_clocks_mhz") or ())),
        "--lockclocks": ",".join(map(str, target.get("locked_clocks_mhz") or ())),
        "-c": mode and str(COMPUTE_MODES.index(mode)),
        "-e": None if ecc is None else str(int(ecc)),
    }
    return " ".join(f"{flag} {value}" for flag, value in values.items() if value)

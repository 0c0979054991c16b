"""`--services` where the engine cannot reach systemd, as from a container. The order is the same as the engine's."""

import subprocess

from dcgmi_py import captured
from dcgmi_py.exits import Exit
from dcgmi_py.maintenance import say

FABRIC_MANAGER = "nvidia-fabricmanager"
SERVICES = (FABRIC_MANAGER, "nvidia-persistenced")  # In the order that they stop.
PROGRAM_S = 180


class LocalServices:
    def __init__(self, restart_needs_reset: bool) -> None:
        self._restart_needs_reset = restart_needs_reset
        self._stopped: set[str] = set()

    def stop(self, obstacle: str) -> int:
        say(f"The engine cannot stop the services: {obstacle}.")
        say("This process runs systemctl itself. If it is killed, nothing starts them again.")
        return self._stop()

    def _stop(self) -> int:
        for service in SERVICES:
            state = _run("systemctl", "--quiet", "is-active", service, is_question=True)
            if state == Exit.SPAWN_FAILED:
                return state
            if state != 0:
                continue
            if service == FABRIC_MANAGER and (code := _require_idle()):
                return code
            self._stopped.add(service)
            if code := _run("systemctl", "--quiet", "stop", service):
                return code
        return 0

    def start(self) -> int:
        codes = []
        if FABRIC_MANAGER in self._stopped and self._restart_needs_reset:
            codes.append(self._stop() or _run("nvidia-smi", "-r"))  # A driver's package starts them by itself.
        codes += [_run("systemctl", "--quiet", "start", each) for each in reversed(SERVICES) if each in self._stopped]
        return Exit.GENERIC_ERROR if any(codes) else 0


def _require_idle() -> int:
    """The engine may see none of the host's processes, so the driver is asked."""
    words = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    try:
        done = captured.run(words, PROGRAM_S)
        done.check_returncode()
    except (OSError, subprocess.SubprocessError) as error:
        say(f"Fabric Manager stops only on an idle node, and whether this is one is unknown: {error}.")
        return Exit.IN_USE
    pids = done.stdout.split()
    if pids:
        say(f"Fabric Manager stops only on an idle node, and these processes use its GPUs: {', '.join(pids)}.")
    return Exit.IN_USE if pids else 0


def _run(*words: str, is_question: bool = False) -> int:
    shown = " ".join(word for word in words if word != "--quiet")
    try:
        code = subprocess.run(
            words, timeout=PROGRAM_S, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        ).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        say(f"Cannot run `{shown}`: {error}.")
        return Exit.SPAWN_FAILED
    if not is_question:
        say(f"`{shown}` failed with {code}." if code else f"`{shown}` is done.")
    return Exit.GENERIC_ERROR if code else 0

"""IMEX, the daemon through which the nodes of one NVLink domain share GPU memory, as on a GB200 rack."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

from dcgmi_py import fabric
from dcgmi_py.fabric import IMEX_CONTROL, IMEX_DOMAIN_STATES, IMEX_STATES
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, Value, declare_field
from hostengine.core.registry import Found
from hostengine.rules import FAILURE, WARNING, WHEN_GONE, Advice, Evidence, Remedy, Violation, rule
from hostengine.rules.causes import declare_cause, declare_needed_by_gpus

IMEX = "imex"
DAEMON = Entity(IMEX, "daemon")
ASK_EVERY_S = 60  # Each question starts a program, and one of them reaches every node of the domain.
ANSWER_S = 20

WAITS_FOR_OTHERS = ("WAITING_FOR_PEERS", "WAITING_FOR_RECOVERY")

DOMAIN = declare_field(1502, "DCGM_FI_IMEX_DOMAIN_STATUS", "IMEXD", IMEX, "UP, DEGRADED or DOWN", type="str")
STATE = declare_field(1503, "DCGM_FI_IMEX_DAEMON_STATUS", "IMEXS", IMEX, "0 to 7, where 5 is ready")
RUNNING = declare_field(8320, "IMEX_RUNNING", "IMEXR", IMEX, "The IMEX daemon's process runs")
ENABLED = declare_field(8321, "IMEX_ENABLED", "IMEXE", IMEX, "systemd starts the IMEX daemon at each boot")

_RESTART = Advice(Remedy.RESTART_SERVICE, "Read /var/log/nvidia-imex.log, and restart nvidia-imex")
_FIND_PEER = Advice(Remedy.NONE, "`nvidia-imex-ctl -N` shows which of the domain's nodes is missing")


class Imex:
    """There is an entity while the host lists a domain's nodes. A scheduler may do that for each job."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._pid: str | None = None
        self._answers: dict[int, Value] = {}
        self._asked_at = -inf

    def find(self) -> Iterator[Found]:
        if not fabric.has_imex_domain(self._root):
            return
        # A daemon that only jobs start is rightly absent for long, and the search is costly.
        if self._pid or self._is_enabled() or time.monotonic() - self._asked_at >= ASK_EVERY_S:
            self._follow(fabric.find_process(self._root, fabric.IMEX, self._pid))
        yield Found(DAEMON)

    def read(self, entity: Entity, field: int) -> Value:
        if field == ENABLED:
            return int(self._is_enabled())
        if not self._pid and not fabric.sees_all_processes(self._root):
            return Missing.NO_PERMISSION
        if field == RUNNING:
            return int(self._pid is not None)
        return self._answers.get(field, Missing.NO_SAMPLE) if self._pid else Missing.NOT_SUPPORTED

    def _follow(self, pid: str | None) -> None:
        if pid != self._pid:
            self._answers = {}
            self._asked_at = -inf
        self._pid = pid
        if time.monotonic() - self._asked_at < ASK_EVERY_S:
            return
        self._asked_at = time.monotonic()
        if pid:  # A dead peer makes the answer slow, and the switches must not wait for that.
            threading.Thread(target=self._ask, args=[self._answers], name=IMEX_CONTROL, daemon=True).start()

    def _is_enabled(self) -> bool:
        return os.path.lexists(self._root / fabric.IMEX_AT_BOOT)

    def _ask(self, answers: dict[int, Value]) -> None:
        for field, arguments, parse in ((STATE, ["-q"], parse_state), (DOMAIN, ["-N", "-j"], parse_domain)):
            try:
                program = fabric.installed_program(self._root, IMEX_CONTROL)
                output = fabric.run_program(program, *arguments, timeout_s=ANSWER_S) if program else ""
                answers[field] = parse(output)
            except TimeoutError:
                answers[field] = Missing.TIMED_OUT
            except PermissionError:
                answers[field] = Missing.NO_PERMISSION
            except OSError:
                answers[field] = Missing.NOT_SUPPORTED


def parse_state(output: str) -> Value:
    """Any other answer says only that the program cannot reach the daemon, as from a container."""
    word = output.strip().upper()
    return IMEX_STATES.index(word) if word in IMEX_STATES else Missing.NOT_SUPPORTED


def parse_domain(output: str) -> Value:
    with suppress(ValueError):
        document, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        state = str(document.get("status")).upper()
        if state in IMEX_DOMAIN_STATES:
            return state
    return Missing.NOT_SUPPORTED


@rule("nvlink", [RUNNING, ENABLED], WHEN_GONE, kind=IMEX, limits={"seconds": 90}, code="IMEX_UNHEALTHY")
def imex_down(e: Evidence) -> Violation | None:
    """A warning if IMEX has a domain and is started at each boot, but does not run. A failure after 90 s."""
    is_down = not e[RUNNING] and bool(e[ENABLED]) and not (e.node.is_detach_requested or e.node.is_in_reset)
    is_failure = e.is_overdue("imex_down", is_down, e.limits["seconds"])
    if not is_down:
        return None
    return Violation(FAILURE if is_failure else WARNING, "the IMEX daemon does not run", _RESTART)


@rule("nvlink", [STATE], WHEN_GONE, kind=IMEX, limits={"seconds": 300}, code="IMEX_UNHEALTHY")
def imex_not_ready(e: Evidence) -> Violation | None:
    """A warning while the IMEX daemon is not ready. A failure after 5 minutes, unless it waits for other nodes."""
    state = IMEX_STATES[min(int(e[STATE]), len(IMEX_STATES) - 1)]
    is_own_fault = state not in ("READY", "UNAVAILABLE", *WAITS_FOR_OTHERS)
    is_failure = e.is_overdue("imex_not_ready", is_own_fault, e.limits["seconds"])
    if state == "READY":
        return None
    advice = _FIND_PEER if state in WAITS_FOR_OTHERS else _RESTART
    return Violation(FAILURE if is_failure else WARNING, f"the IMEX daemon is in the state {state}", advice)


@rule("nvlink", [DOMAIN], WHEN_GONE, kind=IMEX, code="IMEX_UNHEALTHY")
def imex_domain(e: Evidence) -> Violation | None:
    """A warning if the IMEX domain is degraded or down. It is no failure, or one dead node would drain its rack."""
    state = e.text(DOMAIN)
    if state == "UP":
        return None
    return Violation(WARNING, f"the IMEX domain is {state.lower()}", _FIND_PEER)


declare_needed_by_gpus(IMEX)
declare_cause(IMEX, "imex_not_ready", ["imex_domain"])

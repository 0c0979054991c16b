"""Asks many hosts at once. One that fails or is silent becomes a row, and holds up no other."""

import math
import queue
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dcgmi_py import Client, ClientError, Refused
from dcgmi_py.exits import Exit, exit_for
from dcgmi_py.fleet.hosts import Host
from dcgmi_py.fleet.rows import Row, row_of, unreachable
from dcgmi_py.remote import is_remote
from dcgmi_py.terminal import unfiltered

Question = Callable[[Client], Row]

# Directly, and through ssh or kubectl, where each host costs a process and a login.
PARALLEL = (1024, 128)
TIMEOUT_S = (5, 20)
WHOLE_ANSWER = 4  # In timeouts. An answer takes several requests, and a busy node must not pass for a dead one.
FILES_PER_HOST = 6


class Fleet:
    def __init__(self, client: Client, hosts: Sequence[Host], timeout_s: float | None, parallel: int | None) -> None:
        """`client` gives the credentials."""
        logs_in = any(is_remote(host.address or "") for host in hosts)
        self.hosts = hosts
        self._timeout_s = timeout_s or TIMEOUT_S[logs_in]
        self._parallel = min(parallel or PARALLEL[logs_in], _raise_file_limit() // FILES_PER_HOST)
        self._clients = {host: client.at(host.address, timeout_s=self._timeout_s) for host in hosts if host.address}

    @property
    def is_simulated(self) -> bool:
        return any(client.simulated for client in self._clients.values())

    def ask(self, question: Question, hosts: Sequence[Host] | None = None, is_long: bool = False) -> list[Row]:
        """Each request has the timeout. Unless `is_long`, the whole answer has a deadline too."""
        hosts = self.hosts if hosts is None else hosts
        waiting = deque(hosts)
        deadlines: dict[Host, float] = {}  # The earliest comes first.
        answers: queue.SimpleQueue[tuple[Host, Row]] = queue.SimpleQueue()
        rows: dict[Host, Row] = {}

        def work(host: Host) -> None:
            answers.put((host, self._ask_one(host, question)))

        with _progress(len(hosts)) as advance:
            while waiting or deadlines:
                while waiting and len(deadlines) < self._parallel:
                    host = waiting.popleft()
                    threading.Thread(target=work, args=[host], daemon=True).start()
                    deadlines[host] = math.inf if is_long else time.monotonic() + WHOLE_ANSWER * self._timeout_s
                host, deadline = next(iter(deadlines.items()))
                try:
                    host, row = answers.get(timeout=None if is_long else max(0, deadline - time.monotonic()))
                except queue.Empty:
                    row = unreachable(host, "the engine did not answer in time")
                if deadlines.pop(host, None):
                    rows[host] = row
                    advance()
        return [rows[host] for host in hosts]

    def _ask_one(self, host: Host, question: Question) -> Row:
        if not host.address:
            return unreachable(host, "no pod of the engine runs on it in this --namespace")
        client = self._clients[host]
        try:
            return row_of(host, **question(client))
        except Refused as refusal:
            has_answered = client.simulated is not None
            return row_of(host, reachable=has_answered, error=str(refusal), exit_code=exit_for(refusal.code))
        except ClientError as error:
            return unreachable(host, str(error))
        except Exception as error:  # Whatever one host sends, the others are still reported.
            return row_of(host, error=f"its answer cannot be read ({error!r})", exit_code=Exit.GENERIC_ERROR)
        finally:
            client.close()


def _raise_file_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), "hosts", TimeElapsedColumn())
    with Progress(*columns, console=Console(file=unfiltered(sys.stderr)), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)

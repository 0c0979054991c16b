"""One node's MPI rank. It speaks only to that node's engine, so no token crosses the network.

All ranks go in step: each runs a step, and then gets every rank's result. A rank's error is called its `trouble`.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dcgmi_py import Client, ClientError, Refused, Unreachable, types
from dcgmi_py.diagnostics.blame import blame
from dcgmi_py.locations import API_PORT, local_engine, read_token
from dcgmi_py.signals import catching_signals

MARK = "mndiag:"  # Before each line for the coordinator. The launcher writes there too.
HEARTBEAT = "mndiag-alive:"  # Before a rank's number, on stderr, where it cannot break into a long line of results.
STEP_S = 0.25


class Halt(Exception):
    """Raised on every rank at once. Its argument is each node's trouble, or None."""


class Rank:
    def __init__(self, world: Any, order: dict[str, Any], signals: list[int]) -> None:
        self._world = world
        self._order = order
        self._signals = signals
        self._node = world.Get_rank()
        self._names = [host["name"] for host in order["hosts"]]
        self._client: Client
        self._lease: types.Lease | None = None

    def run(self) -> None:
        troubles = [None] * len(self._names)
        try:
            self._take_part()
        except Halt as halt:
            troubles = halt.args[0]
            culprits = ", ".join(name for name, trouble in zip(self._names, troubles, strict=True) if trouble)
            self.give_up(f"the diagnostic could not go on at {culprits}"[:250])
        reports = self._world.gather(self._report())
        self._tell_coordinator(reports=reports, troubles=troubles)
        self._world.Barrier()  # A rank that left before the slowest had reported would fall silent, and pass for hung.

    def give_up(self, reason: str) -> None:
        if self._lease:
            with suppress(ClientError):
                self._client.stop_diagnostic(self._lease["id"], reason)

    def _take_part(self) -> None:
        leases = self._on_all_ranks(self._reserve)
        is_first = self._node == 0
        number = leases[self._node]["id"]
        sizes = [len(lease["gpus"]) for lease in leases]
        settings = leases[0]["settings"]
        self._tell_coordinator(phase=f"{sum(sizes)} GPUs are reserved", settings=settings)

        def start(rendezvous: str | None) -> types.Lease:
            return self._client.start_lease(number, self._node, sizes, rendezvous)

        # The first node starts alone, and makes the NCCL id by which the others find it.
        self._on_all_ranks(lambda: start(None) if is_first else None)
        leases = self._wait(number, lambda leases: leases[0]["rendezvous"])
        rendezvous = leases[0]["rendezvous"]
        self._on_all_ranks(lambda: None if is_first else start(rendezvous))
        self._tell_coordinator(phase=f"{sum(sizes)} GPUs exchange data")

        self._wait(number, lambda leases: all(lease["phase"] == "measured" for lease in leases))
        results = self._on_all_ranks(lambda: self._client.diagnostic(number)["results"])
        blames = blame(results, self._names, settings)
        self._on_all_ranks(lambda: self._client.finish_lease(number, blames[self._node])["id"])

    def _reserve(self) -> types.Lease:
        order = self._order
        host = order["hosts"][self._node]
        token = None
        if pattern := order["token_file"]:
            token = read_token(pattern.replace("{host}", host["host"]).replace("{port}", str(host["port"])))
        address = local_engine() if host["port"] == API_PORT else f"127.0.0.1:{host['port']}"
        self._client = Client(address, token=token)
        options = {key: order[key] for key in ("parameters", "force", "ttl_s")}
        self._lease = self._client.take_lease(order["coordinator"], entities=host["gpus"], **options)
        return self._lease

    def _wait(self, number: int, condition: Callable[[list[types.Lease]], object]) -> list[types.Lease]:
        while True:
            leases = self._on_all_ranks(lambda: self._renew(number))
            if condition(leases):
                return leases
            time.sleep(STEP_S)

    def _renew(self, number: int) -> types.Lease:
        """Raises Refused if a GPU has left the test, since the other nodes would wait for it in vain."""
        report = self._client.diagnostic(number)
        if report["reason"]:
            raise Refused(409, "stopped", report["reason"])
        for result in report["results"]:
            if result["status"] not in ("pending", "running") and "all_reduce_wrong_words" not in result["figures"]:
                causes = "; ".join(finding["message"] for finding in result["findings"])
                raise Refused(409, "dropped_out", f"GPU {result['gpu']} has left the test: {causes}")
        try:
            return self._client.renew_lease(number)
        except Refused as refusal:
            if refusal.code != "unknown_lease":
                raise
            raise Refused(409, "stopped", self._client.stop_diagnostic(number)["reason"] or "it is over") from None

    def _on_all_ranks(self, step: Callable[[], Any]) -> list[Any]:
        """Runs the step, and returns each rank's result. If it fails on any rank, all of them raise Halt."""
        value = trouble = None
        try:
            if self._signals:
                raise Refused(409, "stopped", "its rank got a signal")
            value = step()
        except (ClientError, OSError, ValueError) as error:
            code = "unreachable" if isinstance(error, Unreachable) else getattr(error, "code", "unauthorized")
            trouble = {"code": code, "message": str(error)}
            if self._signals:  # The others may be gone already.
                self.give_up("the coordinator was stopped")
        values, troubles = zip(*self._world.allgather((value, trouble)), strict=True)
        if any(troubles):
            raise Halt(list(troubles))
        return list(values)

    def _report(self) -> types.Diagnostic | None:
        with suppress(ClientError):
            return self._lease and self._client.diagnostic(self._lease["id"])
        return None

    def _tell_coordinator(self, **message: object) -> None:
        if self._node == 0:
            print(f"\n{MARK}{json.dumps(message)}", flush=True)


def _send_heartbeats(node: int, interval_s: float) -> None:
    """A node that freezes blocks all ranks inside MPI. This tells the coordinator which of them only wait."""
    with suppress(OSError):  # The launcher is gone.
        while True:
            os.write(sys.stderr.fileno(), f"{HEARTBEAT}{node}\n".encode())
            time.sleep(interval_s)


def main() -> None:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(f"MPI cannot be loaded ({error}): install the extra `hostengine[mndiag]` and an MPI on every node")
    text = MPI.COMM_WORLD.bcast("".join(sys.argv[1:]))  # In hex, since a launcher may pass it through a shell.
    order = json.loads(zlib.decompress(bytes.fromhex(text))) if text else None
    if not order or MPI.COMM_WORLD.Get_size() != len(order["hosts"]):
        sys.exit(
            "the ranks do not see each other: srun may need --launcher-flags=--mpi=pmix, or mpi4py has another MPI"
        )
    beat = (MPI.COMM_WORLD.Get_rank(), max(1, order["ttl_s"] / 6))
    threading.Thread(target=_send_heartbeats, args=beat, daemon=True).start()
    with catching_signals() as signals:
        Rank(MPI.COMM_WORLD, order, signals).run()


if __name__ == "__main__":
    main()

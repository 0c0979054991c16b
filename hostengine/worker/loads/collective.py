"""The test of many nodes: each GPU exchanges data with its counterpart on every other node, then all reduce."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from hostengine.worker.catalogue import DAY_S, Bench, Number, Parameter, Team, offered
from hostengine.worker.cuda import Array, CannotRun

EXCHANGES = 5
MAX_ROUNDS = 72  # Or the figures would grow with the square of the nodes.
HEARTBEAT_S = 1
PERIOD = 251  # Of the data. It is small, so that a sum over any number of GPUs is exact.
STREAM = 0  # The default one, which the timer and the checks are on too.

PARAMETERS: dict[str, Parameter] = {
    "time_to_run": Number(60, 0, 7 * DAY_S),
    "min_bandwidth": Number(0),
    "min_all_reduce_bandwidth": Number(0),
}


def partners(node: int, nodes: int) -> Iterator[int | None]:
    """The node's partner in each round, or None if it has none. Up to MAX_ROUNDS nodes, every two meet once."""
    for turn in range(min(nodes, MAX_ROUNDS)):
        other = (turn - node) % nodes
        yield None if other == node else other


class Member:
    """This GPU's rank in the NCCL communicator."""

    def __init__(self, bench: Bench, team: Team) -> None:
        gpu = bench.gpu
        self._gpu = gpu
        self._nccl = gpu.nccl()
        self.rank = sum(team.sizes[: team.node]) + team.position
        self.ranks = sum(team.sizes)
        self._ramp = gpu.xp.arange(gpu.chunk_words, dtype="uint64") % gpu.host.uint64(PERIOD)
        self._received = gpu.chunk()
        self.gigabytes: float = self._ramp.nbytes / 1e9
        rendezvous = team.rendezvous
        if not rendezvous:
            rendezvous = self._nccl.get_unique_id().hex()
            bench.report(rendezvous=rendezvous)
        self._communicator = self._nccl.NcclCommunicator(self.ranks, bytes.fromhex(rendezvous), self.rank)

    def exchange(self, peer: int) -> tuple[float, int]:
        """Returns the seconds that one exchange takes, and how many words arrived wrong."""
        sent = self._data(self.rank)
        expected = self._data(peer)

        def once() -> None:
            self._nccl.groupStart()
            self._communicator.send(sent.data.ptr, sent.size, self._nccl.NCCL_UINT64, peer, STREAM)
            self._communicator.recv(self._received.data.ptr, sent.size, self._nccl.NCCL_UINT64, peer, STREAM)
            self._nccl.groupEnd()

        times = []
        wrong = 0
        for _ in range(EXCHANGES):
            self._received[...] = 0
            times.append(self._gpu.seconds(once))
            wrong += self._gpu.differences(self._received, expected)
        return min(times), wrong  # The first includes connecting, and any may include a wait for the peer.

    def reduce(self, turn: int) -> tuple[float, int]:
        word = self._gpu.host.uint64
        ranks = self.ranks
        seconds = self._gpu.seconds(partial(self._sum, self._data(self.rank + turn), self._received))
        expected = self._ramp * word(ranks) + word(ranks * (ranks - 1) // 2 + ranks * turn)
        return seconds, self._gpu.differences(self._received, expected)

    def any_rank(self, vote: bool) -> bool:
        """Whether any rank votes yes. It returns only when all have voted, so it also serves as a barrier."""
        own = self._gpu.xp.asarray([vote], "uint64")
        total = self._gpu.xp.asarray([0], "uint64")
        self._gpu.seconds(partial(self._sum, own, total))  # Waiting in a copy could hold up the heartbeat's calls.
        return bool(total.get()[0])

    def leave(self) -> None:
        self._communicator.destroy()

    def _data(self, offset: int) -> Array:
        return self._ramp + self._gpu.host.uint64(offset)

    def _sum(self, own: Array, total: Array) -> None:
        nccl = self._nccl
        self._communicator.allReduce(own.data.ptr, total.data.ptr, own.size, nccl.NCCL_UINT64, nccl.NCCL_SUM, STREAM)


def _send_heartbeats(bench: Bench, probe: Callable[[], None]) -> None:
    """One hung GPU stops all the others. Those still answer while they wait, which tells them from it."""
    while True:
        probe()
        bench.report(has_answered=True)
        time.sleep(HEARTBEAT_S)


@offered(None, "Integration", PARAMETERS)
def mnubergemm(bench: Bench) -> None:
    """Exchanges checked data with other nodes, and then reduces over all. It runs under `dcgmi_py mndiag` only.

    It has the name of DCGM's, for the sake of `-r` and `-p`. Only the coordinator can tell who is to blame.
    """
    team = bench.team
    if not team:
        raise CannotRun("team", "this test needs a lease: run `dcgmi_py mndiag`")
    threading.Thread(target=_send_heartbeats, args=(bench, bench.gpu.probe()), daemon=True).start()
    member = Member(bench, team)
    for other in partners(team.node, len(team.sizes)):
        member.any_rank(False)
        if other is not None and team.position < team.sizes[other]:
            seconds, wrong = member.exchange(sum(team.sizes[:other]) + team.position)
            bench.measure(f"node_{other}_gb_per_s", member.gigabytes / seconds)
            bench.measure(f"node_{other}_wrong_words", wrong)

    start_s = bench.elapsed_s
    first_s, total_wrong = member.reduce(0)  # This one includes connecting, so it is left out of the rate.
    total_s = 0.0
    rounds = 0
    is_over = False
    while not member.any_rank(is_over):
        rounds += 1
        seconds, wrong = member.reduce(rounds)
        total_s += seconds
        total_wrong += wrong
        is_over = bench.elapsed_s - start_s >= bench["time_to_run"]
    # As nccl-tests counts it: what crosses each GPU's link.
    gigabytes = member.gigabytes * 2 * (member.ranks - 1) / member.ranks
    mean_s = total_s / rounds if rounds else first_s
    bench.measure("all_reduce_gb_per_s", gigabytes / mean_s)
    bench.measure("all_reduce_wrong_words", total_wrong)
    member.leave()
    if member.ranks == 1:
        raise CannotRun("team", "there is only one GPU, so no data has crossed any link")

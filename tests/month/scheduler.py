"""The scripted scheduler: a file for each node, which its engine and the script both change. They never run at once."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

from hostengine.schedulers.scheduler import Cluster, DrainedBy, NodeState, Scheduler


@dataclass
class Record:
    reason: str | None = None  # Why its engine has drained the node.
    place: int = 0  # In the order of the cluster's drains.
    jobs: list[str] = field(default_factory=list)
    wants_reboot: bool = False
    history: list[str | None] = field(default_factory=list)  # The reason of each drain, and None for each return.


def read(path):
    return Record(**json.loads(path.read_text()))


def write(path, record):
    path.write_text(json.dumps(vars(record)))


@contextmanager
def changing(path):
    record = read(path)
    yield record
    write(path, record)


def drained(folder):
    """The records of the nodes that are out, by name."""
    records = {path.name: read(path) for path in folder.iterdir()}
    return {name: record for name, record in records.items() if record.reason is not None}


class ScriptedScheduler(Scheduler):
    name = "scripted"

    def __init__(self, path):
        self.node_name = path.name
        self._path = path

    async def state(self):
        record = read(self._path)
        by = DrainedBy.NOBODY if record.reason is None else DrainedBy.ENGINE
        return NodeState(by, record.reason or "", record.jobs)

    async def cluster(self):
        out = drained(self._path.parent)
        return Cluster(len(list(self._path.parent.iterdir())), sorted(out, key=lambda name: out[name].place))

    async def drain(self, reason):
        with changing(self._path) as record:
            if record.reason is None:
                record.place = 1 + max((other.place for other in drained(self._path.parent).values()), default=0)
                record.history.append(reason)
            record.reason = reason

    async def resume(self):
        with changing(self._path) as record:
            if record.reason is not None:
                record.history.append(None)
            record.reason = None

    async def evict(self):
        raise AssertionError("with the default settings nothing is evicted")

    async def reboot(self, reason):
        with changing(self._path) as record:
            record.wants_reboot = True

    async def cancel_reboot(self):
        with changing(self._path) as record:
            record.wants_reboot = False

"""The bench with policies, and with their actions too."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.modules import policy
from hostengine.modules.devices.stored import RESETS
from hostengine.modules.policy import actions, program, webhook
from hostengine.modules.policy.failure import ActionFailed
from hostengine.modules.policy.reset import Resetter
from hostengine.modules.policy.stored import PENDING_ACTIONS
from tests.core.bench import TEMP, TICK_S, Bench
from tests.stored.round_trip import as_next_engine_reads

HOT = {"max_temperature_c": 80}
XID = {"xid": True}
HOOK = {"type": "webhook", "url": "http://127.0.0.1/s3cret"}
DRAIN = {"type": "program", "name": "drain"}
RESET = {"type": "reset"}


class PolicyBench(Bench):
    def __init__(self, definitions=None):
        super().__init__(gpus=2, definitions=definitions)
        self.acted = []
        self.start().run(2)

    def start(self):
        self.policies = policy.Policies(self.node, lambda _, notice: self.acted.append(notice), health=None)
        self.node.modules = [self.policies]
        return self

    def restart(self, boot_id=""):
        self.node = Node(as_next_engine_reads(self.node.definitions), 0, boot_id)
        return self.start()

    def arm(self, conditions, group=0, clear_after_s=5):
        self.change(policy.set_policy, group, policy.parse_policy(conditions, [], clear_after_s))
        return self.run(2)

    def set(self, values, slot=1):
        self.cards[slot].values |= values
        return self.run(2)

    @property
    def story(self):
        return [(notice.gpu, notice.data.get("reason", "violation")) for notice in self.acted]


class ActionBench(Bench):
    """Stands in for the engine too. Each try ends at once, and raises `failure` if there is one."""

    about = SimpleNamespace(hostname="node", simulated=True)
    is_stopping = False
    health = None

    def __init__(self, monkeypatch):
        super().__init__(gpus=2)
        self.journal = SimpleNamespace(last_seq=0)
        self.failure = ActionFailed("it is down")
        self.clock_offset = 1e9
        self.tries = []
        self._spawned = []
        clocks = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now + self.clock_offset)
        monkeypatch.setattr(actions, "time", clocks)
        monkeypatch.setattr(webhook, "post", self.deliver)
        monkeypatch.setattr(program, "run", self.deliver)
        self.start().run(2)

    def start(self):
        self.actions = policy.Actions(
            self, Path(), Resetter(lambda: None, self._reset, lambda: list(self.node.definitions.rows(RESETS)))
        )
        self.node.modules = [policy.Policies(self.node, self.actions.enqueue, self.health), self.actions]
        return self

    def restart(self, boot_id=""):
        self.journal.last_seq += len(self.node.notices)
        self.node = Node(as_next_engine_reads(self.node.definitions), 0, boot_id)
        return self.start()

    def arm(self, conditions, *chosen, group=0):
        self.change(policy.set_policy, group, policy.parse_policy(conditions, chosen, 5))
        return self.run(2)

    def heat(self, celsius, slot=1):
        self.cards[slot].values[TEMP] = celsius
        return self

    def tick(self, seconds=TICK_S):
        super().tick(seconds)
        while self._spawned:
            with pytest.raises(StopIteration):
                self._spawned.pop(0).send(None)

    def spawn(self, work, part):
        self._spawned.append(work)

    async def stored(self):
        pass

    async def deliver(self, *arguments):
        event = arguments[-1]
        assert event["seq"] in [pending.seq for pending in self.node.definitions.rows(PENDING_ACTIONS).values()]
        self.tries.append(SimpleNamespace(at=self.now, failed=bool(self.failure), **event))
        if self.failure:
            raise self.failure
        return "done"

    async def _reset(self, gpu, timeout_s):
        bus_id = gpu.key
        self.tries.append(bus_id)
        if self.failure:
            raise self.failure
        self.node.notices.append(Notice("gpu_reset", "", data={"pci_bus_id": bus_id}))

    def recover(self):
        self.failure = None
        return self

    @property
    def delivered(self):
        return [(each.kind.removeprefix("policy_"), each.gpu) for each in self.tries if not each.failed]

    @property
    def outcomes(self):
        return [notice.data["outcome"] for notice in self.notices("policy_action")]

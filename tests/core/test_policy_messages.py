"""What a notify action says, and when."""

import pytest

from hostengine.core.fields import find_field
from hostengine.core.tenant import Tenant
from hostengine.modules import drills
from hostengine.modules.policy import notify
from hostengine.modules.policy.failure import ActionFailed
from tests.core.bench import TEMP
from tests.core.policy_bench import HOOK, HOT, ActionBench

NOTIFY = {"type": "notify", "url": "ntfy://127.0.0.1/s3cret"}


@pytest.fixture
def bench(monkeypatch):
    async def send(url, message):
        if found.failure:
            raise found.failure
        found.sent.append(message)
        return "sent"

    monkeypatch.setattr(notify, "send", send)
    found = ActionBench(monkeypatch).recover()
    found.sent = []
    return found


def test_a_message_outlasts_a_restart_with_the_tenants_of_its_time(bench):
    bench.node.affected_by = lambda notice, now: (Tenant(7, "7", "python", pod="train", namespace="lab"),)
    bench.failure = ActionFailed("it is down")
    bench.arm(HOT, NOTIFY, HOOK).heat(90).run(5)
    bench.restart().recover().run(20)
    (message,) = bench.sent
    assert (message.title, message.tone) == ("node: GPU 1 needs attention", "warning")
    assert "Affected: 7 (python) in pod lab/train" in message.lines
    assert "Node: node, with simulated GPUs" in message.lines
    assert [tenant["pod"] for tenant in bench.tries[-1].tenants] == ["train"]


def test_names_stay_on_their_line_and_out_of_the_title_and_cannot_fill_the_message(bench):
    names = [f"{number}\r\nBcc: x@example.org\u2028<!here>" + "&\N{GRINNING FACE}" * 5000 for number in range(16)]
    bench.node.affected_by = lambda notice, now: tuple(Tenant(program=name) for name in names)
    bench.arm(HOT, NOTIFY).heat(90).run(3)
    (message,) = bench.sent
    text = "".join(message.lines)
    assert (message.title, text.isprintable(), set(text) & set("&<>")) == ("node: GPU 1 needs attention", True, set())
    assert len(text.encode()) < 1200
    assert "Affected: 10 more, whom the event names" in message.lines


def test_a_drill_is_marked_as_one_from_its_start_to_its_end(bench):
    bench.arm(HOT, NOTIFY)
    drills.inject(bench.node, bench.gpus[1], find_field(TEMP), 99, 3, bench.now)
    bench.run(15)
    titles = [message.title for message in bench.sent]
    assert titles == ["[drill] node: GPU 1 needs attention", "[drill] node: the alert on GPU 1 has ended"]
    assert all(message.lines[0].startswith("This is a drill") for message in bench.sent)

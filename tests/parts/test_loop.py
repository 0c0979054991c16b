import asyncio
from itertools import chain, repeat

import pytest

from hostengine.core.host import Host
from hostengine.engine import About, Engine
from hostengine.hotplug.kmsg import KernelLog
from hostengine.hotplug.sysfs import Sysfs
from hostengine.store.database import Database


def test_an_engine_that_cannot_step_ends_and_does_not_go_on_looking_well(tmp_path, monkeypatch):
    sysfs, hosts = Sysfs(tmp_path), chain([Host()], repeat(None))
    monkeypatch.setattr(sysfs, "poll", lambda thorough: next(hosts))

    async def run():
        engine = Engine(About("node", 0, False), Database(tmp_path), sysfs, KernelLog(tmp_path), [], 0)
        await asyncio.wait_for(engine.run(), 30)

    with pytest.raises(AttributeError):
        asyncio.run(run())

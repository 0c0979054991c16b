import inspect

import pytest

from tests.services.site import Site

# After these, the engine answers with what it has. The tests here are about its full answers.
BRIEF_WAITS = (
    "engine.loop.FIRST_READING_S",
    "engine.loop.STORED_S",
    "modules.tenants.tenants.NAMES_S",
    "services.jobs.PROCESSES_S",
    "services.samples.FIRST_READING_S",
    "services.values.FIRST_READING_S",
    "services.watches.FIRST_READING_S",
)


@pytest.fixture(autouse=True)
def _wait_for_a_busy_machine(monkeypatch):
    for name in BRIEF_WAITS:
        monkeypatch.setattr(f"hostengine.{name}", 15)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.run(site.start())
    yield site
    site.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An async test runs on its engine's loop."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    arguments["site"].run(test(**arguments))
    return True

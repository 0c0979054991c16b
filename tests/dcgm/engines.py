"""An engine that the tests of one file share."""

from contextlib import contextmanager

from tests.harness import Engine, until


@contextmanager
def two_h100s(folder, *flags, faults=()):
    """`faults` has the slot, the name and the value of each that is there from the start."""
    engine = Engine(folder, "--socket", folder / "s", *flags, preset="h100")
    engine.socket = folder / "s"
    for slot in range(2, 8):
        engine.machine.remove(slot, 5)
    for fault in faults:
        engine.machine.set_value(*fault)
    try:
        until(engine.start().reporting, [0, 1])
        yield engine
    finally:
        assert engine.stop() == 0
    assert "Traceback" not in engine.log

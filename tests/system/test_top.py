import os
import re
import select
import signal
import termios
from types import SimpleNamespace

import pytest

from dcgmi_py import Client
from dcgmi_py.top.feeds import LOAD, Status
from dcgmi_py.top.frame import BARS, draw
from tests.harness import TEMP, command, free_address, run, until

LEAVE_SCREEN, SHOW_CURSOR, HOME = "\x1b[?1049l", "\x1b[?25h", "\x1b[H"
VALUE = r"\d[%GWC]\b|\d%"


class Top:
    """`top` with no token, on a terminal of its own."""

    def __init__(self, spawn, engine):
        self.keyboard, self.terminal = os.openpty()
        self.resize(24, 80)
        self.mode, self.output = termios.tcgetattr(self.terminal), b""
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.terminal)
        environment = {"TERM": "xterm", "LANG": "C.UTF-8", "HOME": str(engine.state_dir)}
        self.process = spawn(["setsid", "--ctty", *engine.cli_command("top")], env=environment, **ends)

    def resize(self, lines, columns):
        termios.tcsetwinsize(self.terminal, (lines, columns))

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 65536)
        return self.output.decode(errors="replace")

    def screen(self):
        """The last frame that is known to be whole."""
        frames = self.read().rsplit(HOME, 2)
        return re.sub(r"\x1b\[[\d;?]*\w|\r", "", frames[1]) if len(frames) == 3 else ""

    def shows(self, pattern):
        found = until(lambda: re.search(pattern, self.screen(), re.MULTILINE))
        return found.string


@pytest.fixture
def top(spawn):
    tops = []
    yield lambda engine: tops.append(Top(spawn, engine)) or tops[-1]
    for each in tops:
        os.close(each.keyboard)
        os.close(each.terminal)


def row(screen, gpu):
    return re.search(rf"^ +{gpu} .*", screen, re.MULTILINE)[0]


def test_processes_are_counted_for_anyone_and_listed_with_the_token(engine):
    engine.unbind(2)
    with engine.machine.job(1):
        # Each answer waits for the driver process for only a second.
        until(lambda: [(entry["gpu"], entry["count"]) for entry in engine.client.processes()], [(0, 0), (1, 1)])
        (process,) = until(lambda: engine.client.processes()[1]["processes"])
        assert (process["pid"], process["memory_bytes"] > 0) == (os.getpid(), True)
        stranger = Client(engine.address)
        until(lambda: [(entry["count"], entry["processes"]) for entry in stranger.processes()], [(0, None), (1, None)])
        until(lambda: re.search(rf"GPU 1 +pid {os.getpid()} +\S+ +\S+ +\d+ MiB", engine.cli("top").stdout))
        until(lambda: "Processes  1 hidden: needs the token" in run(engine.cli_command("top"), env={}).stdout)


def test_a_sick_gpu_neither_fails_nor_holds_up_the_list_of_processes(engine):
    def listed():
        return [(entry["count"], entry["reason"]) for entry in engine.client.processes()]

    engine.machine.set_fault(1, "hang")
    until(listed, [(0, None), (None, "timed_out"), (0, None)])  # An answer from before it is known to be hung.
    until(listed, [(0, None), (None, "hung"), (0, None)])
    frame = engine.cli("top").stdout
    assert "not known on GPU 1" in frame
    assert re.match(r" +1 hung", row(frame, 1))
    assert not re.search(VALUE, row(frame, 1))


def test_one_frame_is_plain_and_needs_an_engine(engine):
    engine.client.inject(1, TEMP, 99)
    frame = engine.cli("top").stdout
    assert frame.startswith(" simulated ")
    assert "\x1b" not in frame
    assert re.fullmatch(r" +0 ok +\d+% .* [\d.]+/\d+G .* \d+/\d+W .* \d+C .* 0", row(frame, 0))
    assert "99C*" in row(frame, 1)
    in_ascii = run(engine.cli_command("top"), env={"PYTHONIOENCODING": "ascii"}).stdout
    assert len(row(in_ascii, 0)) == len(row(frame, 0))
    assert "no engine" in run([command("dcgmi_py"), "top", "--host", free_address()], exits=235).stderr


def test_missing_values_and_odd_text(engine):
    client = engine.client
    node = client.node() | {"hostname": "[bold]a[/x] :smile: \x1b[2J\x9b\n\u202eb"}
    gpus = client.gpus()
    readings = {LOAD: {"value": None, "reason": "stale"}, TEMP: {"value": None, "reason": "x" * 40}}
    feeds = SimpleNamespace(
        status=SimpleNamespace(fresh=Status(node, client.driver(), gpus, [], [], [])),
        rounds=SimpleNamespace(fresh=[{gpus[0]["uuid"]: readings}]),
        processes=SimpleNamespace(fresh=None),
        reservations=SimpleNamespace(fresh=None),
    )
    frame = "\n".join(line.plain for line in draw(feeds, 80))
    assert "[bold]a[/x] :smile: ?[2J? ?b" in frame
    assert row(frame, 0).split() == ["0", "ok", "stale", "-", "-", "-", "-"]
    assert row(frame, 1).split() == ["1", "ok", "-", "-", "-", "-", "-"]


def test_it_fits_the_terminal_and_says_what_it_left_out(prepare, top):
    engine = prepare(preset="h100").start()
    until(engine.reporting, list(range(8)))
    engine.machine.raise_xid(2, 48)
    until(lambda: len(engine.events("health_incident")), 2)  # The driver also asks for a reset.
    view = top(engine)
    view.shows(r"^  2 failure +\d+%")
    screen = view.shows(r"^Incidents.*\n  failure +GPU 2: XID 48.*\n  failure +GPU 2: the driver asks")
    assert all(re.search(r"%.*G.*W.*C.* [0-] *$", row(screen, gpu)) for gpu in range(8))
    assert re.search(r"^Recent events  \d more not shown", screen, re.MULTILINE)
    view.resize(10, 50)
    assert "Recent events  10 more not shown" in view.shows("^6 more GPUs do not fit")


def test_it_lives_through_an_unbind_a_detach_and_a_hung_engine(engine, top):
    view = top(engine)
    view.shows(r"^  1 ok +\d+%")
    engine.unbind(1)
    assert not re.search(VALUE, row(view.shows("^  1 detached"), 1))
    engine.bind(1)
    engine.client.detach_driver()
    assert not re.search(VALUE, view.shows(r"^The driver is detached(.|\n)*^  0 detached"))
    engine.client.attach_driver()
    view.shows(r"^  1 ok +\d+%")

    engine.process.send_signal(signal.SIGSTOP)
    try:
        screen = view.shows(r"^No answer for \d+ s")
    finally:
        engine.process.send_signal(signal.SIGCONT)
    assert row(screen, 0).split() == ["0", "unknown"]
    assert "simulated" in screen
    view.shows(r"^  0 ok +\d+%")


def test_a_history_stays_with_its_gpu_through_a_restart_that_loses_another(engine, top):
    view = top(engine)
    view.resize(40, 250)
    view.shows(r"^  2 ok +\d+%")
    engine.client.inject(1, LOAD, 100)
    engine.client.inject(2, LOAD, 0)
    view.shows(rf"^  1 ok +100%\* [^G]*{BARS[-1] * 5}  (.|\n)*^  2 ok +0%\* [^G]*{BARS[0] * 5}  ")
    engine.kill()
    view.shows("^No answer .* no engine is running")
    engine.machine.remove(0, 5)
    engine.start()
    screen = view.shows(r"^  0 detached (.|\n)*^  1 ok +\d+% (.|\n)*^  2 ok +\d+% .*\nIncidents")
    loads = [row(screen, gpu).partition("G")[0] for gpu in (1, 2)]
    assert [(BARS[-1] * 5 in load, BARS[0] * 5 in load) for load in loads] == [(True, False), (False, True)]


def test_events_start_afresh_with_another_journal(engine, top):
    view = top(engine)
    engine.machine.raise_xid(0, 13)
    view.shows(r"Recent events(.|\n)*XID 13")
    engine.stop()
    for file in engine.state_dir.glob("**/state.db*"):
        file.unlink()
    engine.start()
    engine.unbind(2)
    view.shows(r"Recent events.*\n.*GPU 2 .*detached")


@pytest.mark.parametrize("key", [b"q", b"\x03", None], ids=["q", "Ctrl-C", "SIGTERM"])
def test_it_gives_the_terminal_back(engine, top, key):
    view = top(engine)
    view.shows("q quits")
    assert termios.tcgetattr(view.terminal) != view.mode
    os.write(view.keyboard, key) if key else view.process.terminate()
    until(lambda: view.read() and view.process.poll(), 0)
    assert termios.tcgetattr(view.terminal) == view.mode
    last = view.read().rpartition(HOME)[2]
    assert all(code in last for code in (LEAVE_SCREEN, SHOW_CURSOR))

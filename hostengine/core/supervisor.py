"""Decides when driver processes start and stop, and sets each card's state from what they report.

A session is the record of one driver process. The *main* session samples every healthy card. A card that fails is
*excluded* from it, and a short *probe* session tries it again, so that a card which still fails, hangs or crashes does
not interrupt the others. A probe also shows whether a library that was replaced on disk still works.

The engine keeps one process for each of `sessions`, and kills those that are stopped.
"""

import signal
from collections.abc import Iterable
from math import inf

from hostengine.core.boot import KnownGpu
from hostengine.core.entity import State
from hostengine.core.host import NOT_ON_PCI, Binding, Host
from hostengine.core.messages import (
    DriverCause,
    Entered,
    Heartbeat,
    Identified,
    InitFailed,
    LibraryChanged,
    Lost,
    Message,
    Readings,
    Ready,
)
from hostengine.core.notices import Notice
from hostengine.core.sessions import OUT_OF_REACH, REACH_RETRY_S, CardRecord, CardStatus, Session, retry_delay
from hostengine.core.states import STARTING, DriverError, DriverState, DriverStatus

SILENCE_S = 8
KILL_S = 8  # Without persistence mode, closing the GPUs shuts each one down.
# The deadline for nvmlInit doubles when it is missed, so that a slow one succeeds in the end.
MIN_INIT_S = 12
MAX_INIT_S = 96
STEADY_S = 30  # A session that lasted this long was not part of a crash loop.
CRASH_LOOP = 4  # Crashes in a row that no card explains.
SERIAL_AFTER_CRASH_S = 600  # For this long after a crash, new sessions read one card at a time.
LIBRARY_RETRY_S = 30

# Up to driver 570, NVML also holds a GPU that is being unbound, so the others are then sampled in short windows.
# A blocked unbind checks for open handles every 0.5 s. Close NVML for two checks (1.1 s), and keep it open for at most
# 1.75 s, so that the unbind ends within 3 s.
CLOSED_S = 1.1
MAX_WINDOW_S = 1.75
MAX_MISSED_WINDOWS = 2  # A window is shorter than any call's deadline, so a hang shows as missed windows.

NO_ANSWER = "NVML calls on it do not return"
STUCK = DriverStatus(DriverState.HUNG, "a driver process is stuck in the kernel and outlives SIGKILL")


def _outlives_kill(session: Session, now: float) -> bool:
    return session.stopped_at is not None and now - session.stopped_at > KILL_S


class Supervisor:
    def __init__(self, notices: list[Notice], known: Iterable[KnownGpu]) -> None:
        self.cards: dict[Binding, CardRecord] = {}
        self.main: Session | None = None
        self.probe: Session | None = None
        self.status = STARTING
        self.starts = 0
        self.failed_attaches = 0
        self.is_stuck = False  # A process outlives SIGKILL. Its session stays, so that no other is started.
        self.is_suspended = False  # For a moment nothing may hold the driver, though no GPU detaches for that.
        # Why the library on disk fails, while the loaded one still works.
        self.library_error: DriverError | None = None
        self._test_library_at = inf
        self._notices = notices
        self._before_restart = {Binding(gpu.bus_id, gpu.inode): gpu for gpu in known if not gpu.reason}
        self._host = Host()
        self._last_attach: DriverStatus | None = None  # How the latest try to attach ended.
        self._failed_starts = 0
        self._start_at = 0.0
        self._closed_until = 0.0
        self._serial_until = 0.0
        self._empty_windows = 0
        self._init_s: float = MIN_INIT_S

    @property
    def sessions(self) -> list[Session]:
        return [session for session in (self.main, self.probe) if session]

    @property
    def card_statuses(self) -> dict[Binding, CardStatus]:
        return {binding: card.status for binding, card in self.cards.items()}

    @property
    def is_settled(self) -> bool:
        """The driver is attached, and every bound card has been tried."""
        return self.status.state is DriverState.ATTACHED and all(card.status.state for card in self.cards.values())

    @property
    def is_at_rest(self) -> bool:
        """One process samples every card, and nothing waits to be started, stopped or tried again."""
        main = self.main
        if not main or main.settled_at is None or main.stopped_at is not None or self.probe or self._host.leaving:
            return False
        return not any(card.is_excluded for card in self.cards.values())

    @property
    def has_version_mismatch(self) -> bool:
        """The library on disk does not match the kernel module."""
        if self.status.state is DriverState.ATTACHED and self.library_error:
            return self.library_error.cause is DriverCause.VERSION_MISMATCH
        return self.status.cause is DriverCause.VERSION_MISMATCH

    def retry_now(self) -> None:
        self._start_at = 0

    def step(self, host: Host, is_detach_requested: bool, now: float) -> None:
        if host != self._host:
            self._follow_host(host, now)

        stuck = [session for session in self.sessions if _outlives_kill(session, now)]
        self.is_stuck = bool(stuck)
        if is_detach_requested or host.obstacle:
            self._release_driver(is_detach_requested, now)
        elif self.main in stuck:
            self._last_attach = STUCK
            self._mark_unread(State.HUNG, STUCK.reason)
        elif self.is_suspended:
            self._stop_all(now)
        else:
            self._start_sessions(now)
        for session in self.sessions:
            if session.stopped_at is None:
                self._advance(session, now)
        self._publish(is_detach_requested)

    def on_message(self, session: Session, message: Message, now: float) -> None:
        if session.stopped_at is not None:
            return
        session.heard_at = now
        match message:
            case Readings(bus_id=bus_id, is_warm=True):  # First, as nearly all are.
                self._accept(session, session.cards[bus_id], now)
            case Ready(version, has_gpus):
                session.version = version
                session.has_gpus = has_gpus
                if session is self.main:  # A probe's init is always quick, as the GPUs are already running.
                    self._init_s = min(MAX_INIT_S, max(MIN_INIT_S, 2 * (now - session.started_at)))
                if session is self.main or session.tests_library:
                    self.library_error = None
            case LibraryChanged() if session is self.main:
                self._test_library_at = now
            case InitFailed(reason, cause):
                self._fail(session, DriverState.WAITING, reason, now, cause)
            case Entered(bus_id):
                session.entered = session.cards[bus_id]
            case Identified(bus_id, identity):
                if card := self.cards.get(session.cards[bus_id]):
                    card.status = card.status._replace(identity=identity)
            case Lost(bus_id, is_out_of_reach=True) if self._was_never_opened(session.cards[bus_id]):
                self._exclude(session, session.cards[bus_id], State.DETACHED, OUT_OF_REACH, now)
                self.cards[session.cards[bus_id]].retry_at = now + REACH_RETRY_S
            case Lost(bus_id, reason):
                self._exclude(session, session.cards[bus_id], State.LOST, reason, now)
            case Heartbeat(stuck):
                for bus_id in stuck:
                    self._on_stuck_call(session, session.cards[bus_id], now)
        entered = session.entered
        if entered and isinstance(message, Readings | Lost) and entered == session.cards[message.bus_id]:
            session.entered = None

    def exited(self, session: Session, code: int, now: float) -> None:
        """The process has ended with this exit code, or with minus this signal."""
        if session.stopped_at is None:
            self._crashed(session, code, now)
        if session is self.main:
            self.main = None
        else:
            self.probe = None
        self._closed_until = now + CLOSED_S

    @property
    def _is_attached(self) -> bool:
        return self._last_attach is not None and self._last_attach.state is DriverState.ATTACHED

    def _was_never_opened(self, binding: Binding) -> bool:
        """Only such a card is merely out of reach. One that was read before, and is now out of reach, has failed."""
        card = self.cards.get(binding)
        if card is None or card.status.identity:
            return False
        return not (card.before_restart and card.before_restart.is_sick)

    def _on_stuck_call(self, session: Session, binding: Binding, now: float) -> None:
        card = self.cards.get(binding)
        if binding in session.awaited or (card and not card.is_excluded):
            self._exclude(session, binding, State.HUNG, NO_ANSWER, now)

    def _follow_host(self, host: Host, now: float) -> None:
        if host.leaving - self._host.leaving:
            self._closed_until = now + CLOSED_S
        if (host.bound, host.module_state) != (self._host.bound, self._host.module_state):
            self._failed_starts = 0
            self._start_at = 0
        cards = {}
        for binding in sorted(host.bound):
            cards[binding] = self.cards.get(binding) or CardRecord(
                before_restart=self._before_restart.pop(binding, None)
            )
        self.cards = cards
        self._host = host

    def _release_driver(self, is_detach_requested: bool, now: float) -> None:
        self._stop_all(now)
        self._last_attach = None
        if is_detach_requested:
            self.cards = {binding: CardRecord(CardStatus(card.status.identity)) for binding, card in self.cards.items()}
        else:
            self._mark_unread(State.LOST, self._host.obstacle)

    def _stop_all(self, now: float) -> None:
        for session in self.sessions:
            session.stop(now)

    def _start_sessions(self, now: float) -> None:
        must_stay_closed = self._host.leaving and now < self._closed_until
        if not self.main and now >= self._start_at and not must_stay_closed:
            self.starts += 1
            healthy = {binding.bus_id: binding for binding, card in self.cards.items() if not card.is_excluded}
            self.main = Session(self._host, now, healthy, is_serial=now < self._serial_until)
        is_running = self.main and self.main.stopped_at is None and not self.main.is_superseded
        if is_running and not self.probe and self._is_attached:
            due = {
                binding.bus_id: binding
                for binding, card in self.cards.items()
                if card.is_excluded and card.retry_at <= now
            }
            if due or self._test_library_at <= now:
                tests_library = self._test_library_at < inf
                self.probe = Session(self._host, now, due, is_serial=True, tests_library=tests_library)
                self._test_library_at = inf

    def _advance(self, session: Session, now: float) -> None:
        if self._host.init_would_block_unbind and now - session.started_at > MAX_WINDOW_S:
            if session is self.main and session.settled_at is None:
                self._end_window(session, now)
            self._stop_all(now)
        elif self._is_outdated(session):
            self._stop_all(now)
        elif now - session.heard_at > SILENCE_S:
            self._fail(session, DriverState.HUNG, f"the driver process was silent for {SILENCE_S} s", now)
            self.retry_now()
        elif not session.version and now - session.started_at > self._init_s:
            if session is self.main:
                self._init_s = min(MAX_INIT_S, 2 * self._init_s)
            self._fail(session, DriverState.HUNG, "nvmlInit did not return in time", now)
        elif session.version and session.settled_at is None and not session.awaited:
            self._settle(session, now)

    def _is_outdated(self, session: Session) -> bool:
        at_start = session.host
        host = self._host
        has_lost_card = not at_start.bound <= host.bound
        has_new_unbind = not host.leaving <= at_start.leaving
        if has_lost_card or has_new_unbind:
            return True  # It may hold a card that the kernel is waiting for.
        if session.settled_at is None:
            return False  # Let it report first, or a series of new cards would keep the others from being read.
        if at_start.bound != host.bound or at_start.leaving != host.leaving:
            return True
        is_done = host.init_would_block_unbind or session.is_superseded
        return is_done and not self.probe

    def _end_window(self, session: Session, now: float) -> None:
        """The window is over, and some cards have not answered."""
        if len(session.awaited) == len(session.cards):
            self._empty_windows += 1
            if self._empty_windows >= MAX_MISSED_WINDOWS:
                reason = "an unbind is blocked, and NVML takes too long to be used without blocking it too"
                self._fail(session, DriverState.WAITING, reason, now)
            return
        for binding in session.awaited & self.cards.keys():
            self.cards[binding].missed_windows += 1
            if self.cards[binding].missed_windows >= MAX_MISSED_WINDOWS:
                self._exclude(session, binding, State.HUNG, NO_ANSWER, now)

    def _settle(self, session: Session, now: float) -> None:
        """Each of the session's cards has answered or failed."""
        session.settled_at = now
        if session is self.main:
            if not self._is_attached:
                self._failed_starts = 0
            reason = NOT_ON_PCI if session.has_gpus and not session.host.cards else None
            self._last_attach = DriverStatus(DriverState.ATTACHED, reason, session.version)
            self._empty_windows = 0
        else:
            session.stop(now)

    def _accept(self, session: Session, binding: Binding, now: float) -> None:
        session.awaited.discard(binding)
        if card := self.cards.get(binding):
            card.is_excluded = False
            card.missed_windows = 0
            if session is self.main:
                card.set_state(State.OK)
                if now - session.started_at > STEADY_S:
                    card.failures = 0
            elif self.main:
                self.main.is_superseded = True

    def _exclude(self, session: Session, binding: Binding, state: State, reason: str, now: float) -> None:
        session.awaited.discard(binding)
        if card := self.cards.get(binding):
            card.set_state(state, reason)
            card.is_excluded = True
            card.postpone(now if session is self.main else session.started_at)

    def _crashed(self, session: Session, code: int, now: float) -> None:
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        if not session.version:
            self._fail(session, DriverState.WAITING, f"the driver process ended with {cause} as it started", now)
            return
        if session is self.main:
            self._notices.append(Notice("driver_crashed", f"the driver process ended with {cause}"))
        is_own_fault = -code not in (signal.SIGKILL, signal.SIGTERM)
        if is_own_fault:
            self._serial_until = now + SERIAL_AFTER_CRASH_S
        if is_own_fault and session.entered:
            self._exclude(session, session.entered, State.LOST, f"NVML crashes on it ({cause})", now)
        elif self._failed_starts + 1 >= CRASH_LOOP and not self._was_steady(session, now):
            self._fail(session, DriverState.WAITING, f"the driver process keeps ending with {cause}", now)
        else:
            self._back_off(session, now)

    def _fail(
        self, session: Session, state: DriverState, reason: str, now: float, cause: DriverCause | None = None
    ) -> None:
        session.stop(now)
        self._back_off(session, now)
        if session is self.main:
            self.failed_attaches += 1
            self._last_attach = DriverStatus(state, reason, cause=cause)
            self._mark_unread(State.HUNG if state is DriverState.HUNG else State.LOST, reason)
        elif session.tests_library and not session.version:
            self.library_error = DriverError(reason, cause)
            self._test_library_at = min(self._test_library_at, now + LIBRARY_RETRY_S)

    def _back_off(self, session: Session, now: float) -> None:
        if session is self.main:
            self._failed_starts = 1 if self._was_steady(session, now) else self._failed_starts + 1
            self._start_at = now + retry_delay(self._failed_starts - 1)
        else:
            for binding in session.awaited & self.cards.keys():
                self.cards[binding].postpone(session.started_at)

    def _was_steady(self, session: Session, now: float) -> bool:
        return session.settled_at is not None and now - session.settled_at > STEADY_S

    def _mark_unread(self, state: State, reason: str | None) -> None:
        """The driver has failed, so the cards that were being read no longer are. None is excluded for that."""
        for card in self.cards.values():
            if (card.status.state or card.before_restart) and not card.is_excluded:
                card.set_state(state, reason)

    def _publish(self, is_detach_requested: bool) -> None:
        if self.is_stuck:
            status = STUCK
        elif is_detach_requested and self.sessions:
            return  # `detached` promises that nothing is held.
        elif is_detach_requested:
            status = DriverStatus(DriverState.DETACHED, "requested")
        elif self._host.obstacle:
            status = DriverStatus(DriverState.WAITING, self._host.obstacle)
        elif self._last_attach:
            status = self._last_attach
        else:
            self.status = STARTING
            return
        if status != self.status:
            self.status = status
            detail = status.reason or f"version {status.version}"
            message = f"the driver is {status.state}: {detail}"
            data = {"reason": status.reason, "version": status.version}
            self._notices.append(Notice(f"driver_{status.state}", message, data=data))

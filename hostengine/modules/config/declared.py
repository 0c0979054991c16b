"""Makes the settings of the configuration file on each GPU that attaches, and watches them from then on."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from hostengine.core.definitions import Definitions
from hostengine.core.entity import Entity, State
from hostengine.core.errors import Code, Refusal, SettingRefusal
from hostengine.core.fields import Missing
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.sessions import Session
from hostengine.core.site import SETTING_DRIFT, SETTING_REFUSED, SETTING_UNREAD, UNMET_SETTINGS
from hostengine.core.states import STARTING, DriverState
from hostengine.engine import Engine
from hostengine.modules.config.apply import Values, announce, apply_setting
from hostengine.modules.config.entries import Entry, Wanted, unmatched, wanted_of
from hostengine.modules.config.settings import (
    DRIFT_INTERVAL_S,
    PERSISTENCE,
    SHOWN,
    Settings,
    agrees,
    as_text,
    check,
    current,
    fields_to_check,
)
from hostengine.modules.config.unmet import Unmet, fields_to_watch, incident_of, judge, pending_incident
from hostengine.rules import Incident, IncidentKey

# Between two tries at one setting. The pause doubles, so that the engine does not fight another program.
FIRST_PAUSE_S = 10
LONGEST_PAUSE_S = 600
CLOCK_SETTLES_S = 1  # After it is locked.
ANSWER_WAIT_S = 2  # For an answer that depends on the settings. Slurm's hooks give the engine 5 s.

SlotTest = Callable[[Definitions, str], bool]


@dataclass
class Setting:
    wanted: Wanted
    is_due: bool = True  # It has yet to be tried, since the attach, the reset or the reload.
    unmet: Unmet | None = None
    retry_at: float = -inf
    pause_s: float = 0
    is_undone_at_once: bool = False  # Of its drift, which is then no failure.

    @property
    def rule(self) -> str | None:
        return self.unmet.rule if self.unmet else None

    @property
    def undoes_drift(self) -> bool:
        return self.rule == SETTING_DRIFT and self.wanted.on_drift == "undo"

    @property
    def is_failure(self) -> bool:
        is_harmless = self.rule == SETTING_UNREAD or (self.undoes_drift and self.is_undone_at_once)
        return self.wanted.is_required and not is_harmless

    def needs_retry(self, now: float) -> bool:
        return (self.undoes_drift or self.rule == SETTING_REFUSED) and now >= self.retry_at

    def back_off(self, now: float) -> None:
        has_been_calm = now > self.retry_at + LONGEST_PAUSE_S
        self.pause_s = FIRST_PAUSE_S if has_been_calm else min(2 * self.pause_s, LONGEST_PAUSE_S)
        self.retry_at = now + self.pause_s


@dataclass
class Card:
    """A GPU, until its next detach or reset."""

    binding: Binding
    settings: dict[str, Setting] = field(default_factory=dict)
    session: Session | None = None  # The driver process under which it was last looked at.
    is_persistent: bool = False
    is_busy: bool = False
    made_at: float = -inf  # Older samples say nothing.


class DeclaredSettings(Module):
    """It comes before health, which then journals also a drift that is undone at once."""

    def __init__(self, engine: Engine, is_resetting: SlotTest, is_persistence_paused: SlotTest) -> None:
        self._engine = engine
        self._node = engine.node
        self._is_resetting = is_resetting
        self._is_persistence_paused = is_persistence_paused
        self._file = ""
        self._entries: Sequence[Entry] = ()
        self._cards: dict[Gpu, Card] = {}

    def configure(self, file: str, entries: Sequence[Entry]) -> None:
        """All are made again. A refusal stands meanwhile, as `incidents` recalls it."""
        self._file = file
        self._entries = entries
        for gpu, card in self._cards.items():
            before = card.settings
            card.settings = self._new_settings(gpu)
            left = [name for name in before if name not in card.settings]
            if left:
                text = f"keeps its {', '.join(left)}, which {file} no longer declares"
                self._node.notices.append(gpu.notice("config_forgotten", text))

    # What other modules ask.

    def of(self, gpu: Gpu) -> Settings:
        return {name: setting.wanted.value for name, setting in self._settings(gpu).items()}

    def differing(self, gpu: Gpu) -> list[str]:
        return [name for name, each in self._settings(gpu).items() if each.rule in (SETTING_DRIFT, SETTING_REFUSED)]

    def unmatched(self) -> list[str]:
        return list(dict.fromkeys(unmatched(self._entries, self._node.inventory.attached)))

    def refuse_change(self, gpu: Gpu, settings: Settings) -> None:
        for name in settings:
            if name in self._settings(gpu):
                what = f"{name} of GPU {gpu.id} is declared in {self._file}"
                raise SettingRefusal(Code.CONFLICT, f"{what}: change it there, and reload the engine", gpu.id, name)

    async def enforce(self, gpus: Sequence[Gpu], timeout_s: float) -> None:
        """Raises a Refusal for the first that is not made. The others are made all the same."""
        for gpu in gpus:
            for setting in self._settings(gpu).values():
                setting.is_due = True
        self._engine.refresh()
        await self._engine.until(lambda: not any(map(self._is_awaited, gpus)), timeout_s)
        for gpu in gpus:
            for name, setting in self._settings(gpu).items():
                if setting.is_due:
                    message = f"the declared {name} of GPU {gpu.id} is not yet made"
                    raise SettingRefusal(Code.NO_ANSWER, message, gpu.id, name)
                if setting.unmet and setting.rule == SETTING_REFUSED:
                    message = f"the declared {name} is not in force: {setting.unmet.detail}"
                    raise SettingRefusal(Code.CONFIG_FAILED, message, gpu.id, name)

    def awaited(self) -> list[Gpu]:
        """The GPUs whose settings are about to be made. One that has refused, or does not answer, is not among them."""
        return list(filter(self._is_awaited, self._node.inventory.attached)) if self._entries else []

    async def wait(self, timeout_s: float = ANSWER_WAIT_S) -> None:
        await self._engine.until(lambda: not self._awaits_driver() and not self.awaited(), timeout_s)

    def may_lack(self, gpu: Gpu, values: Values) -> bool:
        if self._is_pending(gpu):
            return True
        # The values may have been read just before the settings were made. Only this one bars work.
        mode = self._settings(gpu).get("compute_mode")
        if not mode or mode.unmet:
            return False
        found = current("compute_mode", values)
        return not isinstance(found, Missing) and found != mode.wanted.value

    def incidents(self, open_incident: Callable[[IncidentKey], Incident | None]) -> Iterator[Incident]:
        if self._awaits_driver():
            yield pending_incident(None)
        yield from (pending_incident(gpu.entity) for gpu in self.awaited())
        for gpu, card in self._cards.items():
            for name, setting in card.settings.items():
                if setting.is_due:  # A restart or a reload ends a drift, and no other incident or its acknowledgement.
                    rules = (f"{rule}:{name}" for rule in UNMET_SETTINGS if rule != SETTING_DRIFT)
                    keys = (IncidentKey.of(gpu.entity, rule) for rule in rules)
                    yield from filter(None, map(open_incident, keys))
                elif setting.unmet:
                    yield incident_of(gpu.entity, name, setting.wanted.value, setting.unmet, setting.is_failure)

    # What the node asks.

    def required_watches(self) -> Iterator[LiveWatch]:
        for gpu in self._node.inventory.attached:
            fields = [field for name in self._settings(gpu) for field in fields_to_watch(name)]
            if fields:
                yield LiveWatch((*fields, PERSISTENCE), DRIFT_INTERVAL_S, entities=(gpu.entity,))

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind == "gpu_detached":
            self._cards = {gpu: card for gpu, card in self._cards.items() if gpu.id != notice.gpu}

    def on_reset(self, gpu: Entity) -> None:
        self._cards = {each: card for each, card in self._cards.items() if each.entity != gpu}

    def evaluate(self, now: float) -> None:
        if not self._entries:
            return
        main = self._node.supervisor.main
        for gpu in self._node.inventory.attached:
            if self._is_resetting(self._node.definitions, gpu.binding.bus_id):
                self._cards.pop(gpu, None)
                continue
            card = self._card(gpu)
            if card and self._node.is_in_reset:  # That may stop nvidia-persistenced for a while.
                card.is_persistent = False
            if not card or not card.settings or card.is_busy or not self._can_be_set(gpu):
                continue
            if not main or main.settled_at is None or main.stopped_at is not None:
                continue
            if card.session is main:
                self._compare(gpu, card, now)
            if card.session is not main or any(each.is_due or each.needs_retry(now) for each in card.settings.values()):
                card.is_busy = True
                self._engine.spawn(self._make_all(gpu, card, main), self.part)

    def _compare(self, gpu: Gpu, card: Card, now: float) -> None:
        node = self._node
        card.is_persistent = node.latest(gpu.entity, PERSISTENCE, now) == 1
        for name, setting in card.settings.items():
            fields = fields_to_watch(name)
            settled_at = card.made_at + (CLOCK_SETTLES_S if name == "locked_clocks_mhz" else 0)
            if setting.is_due or any(node.sampled_at(gpu.entity, field) <= settled_at for field in fields):
                continue
            if name == "persistence_mode" and self._is_persistence_paused(node.definitions, gpu.binding.bus_id):
                continue
            values = {field: node.latest(gpu.entity, field, now) for field in fields}
            unmet = judge(name, setting.wanted.value, values, setting.unmet)
            if unmet and unmet.rule != setting.rule:
                setting.is_undone_at_once = now >= setting.retry_at
            self._note(gpu, name, setting, unmet)

    # Making them.

    async def _make_all(self, gpu: Gpu, card: Card, session: Session) -> None:
        made: Settings = {}
        try:
            values = await self._read(gpu)
            if values is None:
                return
            has_stayed_persistent = card.is_persistent and values[PERSISTENCE] == 1
            card.is_persistent = values[PERSISTENCE] == 1
            if card.session is not session and not has_stayed_persistent:
                _mark_dropped(card.settings, values)
            card.session = session
            for name, setting in card.settings.items():
                is_current = self._cards.get(gpu) is card and card.settings.get(name) is setting
                if not is_current or not self._can_be_set(gpu):
                    break
                if (setting.is_due or setting.needs_retry(time.monotonic())) and await self._make(gpu, name, setting):
                    made[name] = setting.wanted.value
        finally:
            card.is_busy = False
            card.made_at = time.monotonic()
        self._node.refresh()
        if made:
            announce(self._node, gpu, "config_applied", made)

    async def _read(self, gpu: Gpu) -> Values | None:
        """None if the GPU has left or fallen sick. A timeout is left to `_make`, which makes an incident of it."""
        try:
            return (await self._engine.requests.send(gpu, SHOWN)).values
        except Refusal:
            return dict.fromkeys(SHOWN, Missing.TIMED_OUT) if gpu.state is State.OK else None

    async def _make(self, gpu: Gpu, name: str, setting: Setting) -> bool:
        """Returns whether it had to be changed, and was."""
        value = setting.wanted.value
        is_changed = False
        try:
            values = (await self._engine.requests.send(gpu, fields_to_check({name: value}))).values
            found = current(name, values)
            if isinstance(found, Missing) or not agrees(found, value):
                check(gpu, name, value, values)
                values = await apply_setting(self._engine, gpu, name, value)
                is_changed = True
            unmet = judge(name, value, values, None) if name == "ecc_mode" else None
        except Refusal as refusal:
            if not gpu.is_attached:
                return False
            unmet = Unmet(SETTING_REFUSED, str(refusal))
        self._note(gpu, name, setting, unmet)
        if setting.rule == SETTING_REFUSED or not setting.is_due:
            setting.back_off(time.monotonic())
        setting.is_due = False
        return is_changed

    def _note(self, gpu: Gpu, name: str, setting: Setting, unmet: Unmet | None) -> None:
        """Health journals an incident only while it watches the GPU, and these events come in any case."""
        before = setting.rule
        setting.unmet = unmet
        if setting.rule == before:
            return
        target = as_text(setting.wanted.value)
        notices = self._node.notices
        if before == SETTING_DRIFT and setting.rule != SETTING_REFUSED:
            text = f"has {name} {target} again"
            notices.append(gpu.notice("config_drift_cleared", text, setting=name, current=target, target=target))
        if unmet and unmet.rule == SETTING_DRIFT:
            text = f"has {name} {unmet.detail}, and {target} is declared"
            notices.append(gpu.notice("config_drift", text, setting=name, current=unmet.detail, target=target))
        if unmet and unmet.rule == SETTING_REFUSED:
            notices.append(gpu.notice("config_failed", f"lacks its declared {name}: {unmet.detail}", setting=name))

    # Where each GPU stands.

    def _card(self, gpu: Gpu) -> Card | None:
        """None until NVML has opened it, as its model and its UUID are not known before."""
        if not self._entries or not gpu.is_attached or not gpu.identity:
            return None
        card = self._cards.get(gpu)
        if not card or card.binding != gpu.binding:
            card = Card(gpu.binding, self._new_settings(gpu))
            self._cards[gpu] = card
        return card

    def _new_settings(self, gpu: Gpu) -> dict[str, Setting]:
        return {name: Setting(wanted) for name, wanted in wanted_of(self._entries, gpu).items()}

    def _settings(self, gpu: Gpu) -> Mapping[str, Setting]:
        card = self._card(gpu)
        return card.settings if card else {}

    def _can_be_set(self, gpu: Gpu) -> bool:
        node = self._node
        is_in_reset = node.is_in_reset or self._is_resetting(node.definitions, gpu.binding.bus_id)
        return gpu.state is State.OK and not is_in_reset and not node.definitions.is_driver_detached

    def _is_pending(self, gpu: Gpu) -> bool:
        card = self._card(gpu)
        if not card or not card.settings:
            return False
        may_have_dropped = card.session is not self._node.supervisor.main and not card.is_persistent
        return may_have_dropped or any(setting.is_due for setting in card.settings.values())

    def _is_awaited(self, gpu: Gpu) -> bool:
        return self._can_be_set(gpu) and self._is_pending(gpu)

    def _awaits_driver(self) -> bool:
        supervisor = self._node.supervisor
        is_opening = supervisor.status.state is DriverState.ATTACHED and not supervisor.is_settled
        return bool(self._entries) and (supervisor.status == STARTING or is_opening)


def _mark_dropped(settings: Mapping[str, Setting], values: Values) -> None:
    """Without persistence mode, the driver forgets the settings whenever our process is its last client to go.

    A refusal keeps its pause, as the setting may be what ended the last process. A drift that is as it was stays one.
    """
    for name, setting in settings.items():
        found = current(name, values)
        is_as_before = not isinstance(found, Missing) and setting.unmet == Unmet(SETTING_DRIFT, as_text(found))
        if setting.rule != SETTING_REFUSED and not is_as_before:
            setting.is_due = True

"""What the node asks of health, policy and the other modules."""

from collections.abc import Iterable
from functools import cached_property

from hostengine.core.entity import Entity
from hostengine.core.kernel_lines import ErrorLine
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import Problem
from hostengine.core.tenant import Tenant
from hostengine.core.xids import Raised


class Module:
    """An exception in any of these methods costs only this module's answers."""

    @cached_property
    def part(self) -> str:
        return f"module/{type(self).__name__.lower()}"

    def required_watches(self) -> Iterable[LiveWatch]:
        """The definitions or the GPUs have changed. Returns what must be sampled from now on."""
        return ()

    def on_event(self, notice: Notice, now: float) -> None:
        """Every event, in order, before the next `evaluate`."""

    def on_xid(self, raised: Raised, now: float) -> None:
        """Every XID, also those that the journal sums up, and injected ones."""

    def on_xid_details(self, raised: Raised) -> None:
        """The second source has added to what was heard of an XID."""

    def on_kernel_error(self, error: ErrorLine) -> None:
        """Every new one, also those that the journal leaves out as repeats."""

    def on_reset(self, gpu: Entity) -> None:
        """The engine has reset it without a rebind."""

    def paused_fields(self) -> Iterable[int]:
        """Those that must not be read for now, whoever watches them. Asked together with `required_watches`."""
        return ()

    def problems(self) -> Iterable[Problem]:
        """Failures of the node as a whole that follow from this module's rows and the host."""
        return ()

    def abandoned_slots(self) -> Iterable[str]:
        """The bus ids of the empty slots that an operator has accepted as such. They get no id at the next boot."""
        return ()

    def jobs_on(self, gpu: Entity) -> Iterable[str]:
        """The names of the jobs that have this GPU, as far as this module knows."""
        return ()

    def affected_by(self, notice: Notice, now: float) -> tuple[Tenant, ...]:
        """Who was on the GPU when this happened, if it is a fault."""
        return ()

    def evaluate(self, now: float) -> None:
        """Look at the cache. Called each second, and after every change or event."""

    def on_stop(self) -> None:
        """The engine is stopping: amend the definitions with what is only in memory."""

    def holds_driver(self) -> bool:
        """Whether a process of this module still has the driver open. A detach waits for that to end."""
        return False

    def asks_to_wait(self) -> str | None:
        """What a requested attach or detach should let finish first."""
        return None

"""Reservations of GPUs, and the queue for them."""

import logging
import time
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal
from hostengine.modules import topology
from hostengine.modules.reservations import Reservation
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.ownership import not_yours
from hostengine.services.rights import may_see_names
from hostengine.services.service import Service
from hostengine.services.topology import Wanted

log = logging.getLogger(__name__)

ShortNames = Annotated[
    list[Annotated[str, Field(max_length=limits.NAME_LENGTH)]], Field(max_length=limits.GPUS_PER_NODE)
]


class OwnProcess(Input):
    """`started` is field 22 of /proc/self/stat. The process has a memfd open, named hostengine-reservation-KEY."""

    pid: Annotated[int, Field(ge=1, lt=2**31)]
    started: Annotated[int, Field(ge=0, lt=2**63)]
    key: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class NewReservation(Wanted):
    """It lasts for `hold_s`, or else as long as `process`. With `wait_s`, that process may wait in the queue."""

    entities: ShortNames = Field(default=[])
    outside: ShortNames = Field(default=[])
    shared: bool = False
    hold_s: Annotated[float, Field(ge=1, le=limits.HOLD_S)] | None = None
    wait_s: Annotated[float, Field(ge=1, le=limits.QUEUED_S)] | None = None
    process: OwnProcess | None = None


class ReservationService(Service):
    async def list_reservations(self, caller: Caller) -> list[types.Reservation]:
        await self._modules.reservations.drop_ended()
        return self._modules.reservations.views(self._sight_of(caller))

    async def get_reservation(self, caller: Caller, reservation: int) -> types.Reservation:
        view = self._modules.reservations.view(reservation, self._sight_of(caller))
        if view["state"] == "held":
            await self._engine.stored()  # A waiter starts its command on this answer, so the next engine must know.
        return view

    async def reserve(self, caller: Caller, new: NewReservation) -> types.Reservation:
        reservations = self._modules.reservations
        wish = new.wish()
        topology.candidates(self._node, wish)  # What is wrong with the request is said before anything is read.
        uid = caller.uid
        process = None
        if new.process:
            process, process_uid = await reservations.identify(
                new.process.pid, new.process.started, new.process.key, uid
            )
            if process_uid != uid and not caller.is_admin:
                raise not_yours(f"process {process.pid}")
        elif new.wait_s or not new.hold_s:
            raise Refusal(Code.INVALID, "give the process that waits or keeps the GPUs, or else only hold_s")
        await self._modules.settings.wait()
        now = time.monotonic()
        request = Reservation(
            wish=wish,
            since=now,
            uid=uid,
            user=None if uid is None else await reservations.user_name(uid),
            has_quota=not caller.is_admin,
            is_shared=new.shared,
            process=process,
            hold_s=new.hold_s,
            deadline=now + new.wait_s if new.wait_s else None,
        )
        number = await reservations.reserve(request, self._budgets.reader(caller))
        return reservations.view(number, may_see=lambda _: True)

    async def end_reservation(self, caller: Caller, reservation: int) -> None:
        owner = self._modules.reservations.get(reservation).uid
        if not caller.is_admin and caller.uid != owner:
            raise not_yours(f"reservation {reservation}")
        self._modules.reservations.end(reservation)
        log.info("reservation %d of uid %s was ended by %s", reservation, owner, caller.share)

    def _sight_of(self, caller: Caller) -> Callable[[int | None], bool]:
        return lambda uid: may_see_names(caller, uid, self._modules.tenants.settings)

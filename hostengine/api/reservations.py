"""Routes for reservations."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.reservations import NewReservation

router = Router("/v1", tag="reservations")


@router.get("/reservations")
async def list_reservations(services: Services, caller: Caller) -> list[types.Reservation]:
    """Those that are held and those that wait, in the order of their arrival."""
    return await services.reservations.list_reservations(caller)


@router.post("/reservations", status_code=201, needs_token=True)
async def reserve(services: Services, caller: Caller, body: NewReservation) -> types.Reservation:
    """Chooses GPUs and reserves them in one step, or joins the queue. It needs no token on the Unix socket."""
    return await services.reservations.reserve(caller, body)


@router.get("/reservations/{reservation}")
async def get_reservation(services: Services, caller: Caller, reservation: int) -> types.Reservation:
    """A waiter asks until its `state` is `held`."""
    return await services.reservations.get_reservation(caller, reservation)


@router.delete("/reservations/{reservation}", status_code=204, needs_token=True)
async def end_reservation(services: Services, caller: Caller, reservation: int) -> None:
    """Its owner needs no token on the Unix socket. No process is signalled."""
    await services.reservations.end_reservation(caller, reservation)

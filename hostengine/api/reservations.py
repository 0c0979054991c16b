"""Routes for reservations."""

from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import NEEDS_TOKEN, TheCaller, TheServices
from hostengine.services.reservations import NewReservation

router = APIRouter(prefix="/v1", tags=["reservations"])


@router.get("/reservations")
async def list_reservations(services: TheServices, caller: TheCaller) -> list[types.Reservation]:
    """Those that are held and those that wait, in the order of their arrival."""
    return await services.reservations.list_reservations(caller)


@router.post("/reservations", status_code=201, **NEEDS_TOKEN)
async def reserve(services: TheServices, caller: TheCaller, body: NewReservation) -> types.Reservation:
    """Chooses GPUs and reserves them in one step, or joins the queue. It needs no token on the Unix socket."""
    return await services.reservations.reserve(caller, body)


@router.get("/reservations/{reservation}")
async def get_reservation(services: TheServices, caller: TheCaller, reservation: int) -> types.Reservation:
    """A waiter asks until its `state` is `held`."""
    return await services.reservations.get_reservation(caller, reservation)


@router.delete("/reservations/{reservation}", status_code=204, **NEEDS_TOKEN)
async def end_reservation(services: TheServices, caller: TheCaller, reservation: int) -> None:
    """Its owner needs no token on the Unix socket. No process is signalled."""
    await services.reservations.end_reservation(caller, reservation)

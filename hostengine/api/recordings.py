"""The routes of the flight recorder."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services

router = Router("/v1", tag="recordings")


@router.get("/recordings")
async def list_recordings(services: Services, caller: Caller) -> list[types.RecordingEntry]:
    """Oldest first. Each is listed as soon as its incident is raised."""
    return await services.recordings.list_recordings(caller)


@router.get("/recordings/{recording}")
async def get_recording(services: Services, caller: Caller, recording: int) -> types.Recording:
    """The minutes around an incident. Names that the caller may not see are left out, also of the kernel's lines."""
    return await services.recordings.get_recording(caller, recording)


@router.get("/cards")
async def list_cards(services: Services, caller: Caller) -> list[types.CardRecord]:
    """The lifetime record of each card that this node has had."""
    return await services.recordings.list_cards(caller)


@router.get("/cards/{card}")
async def get_card(services: Services, caller: Caller, card: str) -> types.CardRecord:
    """By its UUID, its serial, or any name of a GPU."""
    return await services.recordings.get_card(caller, card)

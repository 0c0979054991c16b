"""Routes for fields, field groups and watches."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.watches import NewFieldGroup, NewWatch

router = Router("/v1", tag="watches")


@router.get("/fields")
async def list_fields(services: Services, caller: Caller) -> list[types.Field]:
    return await services.watches.list_fields(caller)


@router.get("/fields/{field}")
async def get_field(services: Services, caller: Caller, field: str) -> types.Field:
    """A field goes by its id or any of its names."""
    return await services.watches.get_field(caller, field)


@router.get("/field-groups")
async def list_field_groups(services: Services, caller: Caller) -> list[types.FieldGroup]:
    return await services.watches.list_field_groups(caller)


@router.post("/field-groups", status_code=201, needs_token=True)
async def create_field_group(services: Services, caller: Caller, body: NewFieldGroup) -> types.FieldGroup:
    return await services.watches.create_field_group(caller, body)


@router.get("/field-groups/{field_group}")
async def get_field_group(services: Services, caller: Caller, field_group: int) -> types.FieldGroup:
    return await services.watches.get_field_group(caller, field_group)


@router.delete("/field-groups/{field_group}", status_code=204, needs_token=True)
async def delete_field_group(services: Services, caller: Caller, field_group: int) -> None:
    """Watches that were made from it keep their fields."""
    await services.watches.delete_field_group(caller, field_group)


@router.get("/watches")
async def list_watches(services: Services, caller: Caller) -> list[types.Watch]:
    return await services.watches.list_watches(caller)


@router.post("/watches", status_code=201, needs_token=True)
async def create_watch(services: Services, caller: Caller, body: NewWatch) -> types.Watch:
    """Answers once the fields have been read for the first time."""
    return await services.watches.create_watch(caller, body)


@router.get("/watches/{watch}")
async def get_watch(services: Services, caller: Caller, watch: int) -> types.Watch:
    return await services.watches.get_watch(caller, watch)


@router.delete("/watches/{watch}", status_code=204, needs_token=True)
async def delete_watch(services: Services, caller: Caller, watch: int) -> None:
    await services.watches.delete_watch(caller, watch)

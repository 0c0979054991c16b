"""Takes out of an answer the names that its caller may not see."""

from typing import TypeVar

from dcgmi_py import types
from hostengine.core.tenant import Tenant
from hostengine.modules.tenants import TenantSettings
from hostengine.services.callers import Caller
from hostengine.services.rights import may_see_names

Naming = TypeVar("Naming", types.Event, types.Incident, types.IdleGpu)


def hide_tenants(caller: Caller, document: Naming, settings: TenantSettings) -> Naming:
    if "tenants" not in document:
        return document
    shown = [each for each in document["tenants"] if may_see_names(caller, each["uid"], settings)]
    copy = document.copy()
    copy["tenants"] = shown
    copy["hidden_tenants"] = len(document["tenants"]) - len(shown)
    return copy


def hide_in_event(caller: Caller, event: types.Event, settings: TenantSettings) -> types.Event:
    event = hide_tenants(caller, event, settings)
    data = event["data"]
    names_a_process = event["kind"] == "xid" or "uid" in data  # An action's `program` is the site's own.
    if not names_a_process or may_see_names(caller, data.get("uid"), settings):
        return event
    hidden = [key for key in Tenant._fields if key in data]
    if event["kind"] == "xid" and "name=" in str(data.get("line")):  # The kernel's line names the program.
        hidden.append("line")
    shown = event.copy()
    shown["data"] = data | dict.fromkeys(hidden)
    return shown

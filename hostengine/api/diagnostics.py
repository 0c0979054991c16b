"""Routes for diagnostics, and for the leases of those on many nodes."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.diagnostics import NewDiagnostic, NewLease, Start, Stop, Verdict

router = Router("/v1", tag="diagnostics")


@router.get("/diagnostic-tests")
async def list_diagnostic_tests(services: Services, caller: Caller) -> list[types.DiagnosticTest]:
    return await services.diagnostics.list_diagnostic_tests(caller)


@router.get("/diagnostics")
async def list_diagnostics(services: Services, caller: Caller) -> list[types.DiagnosticEntry]:
    return await services.diagnostics.list_diagnostics(caller)


@router.post("/diagnostics", status_code=202, needs_token=True)
async def start_diagnostic(services: Services, caller: Caller, body: NewDiagnostic) -> types.Diagnostic:
    """With neither entities nor a group, it tests every GPU."""
    return await services.diagnostics.start_diagnostic(caller, body)


@router.get("/diagnostics/{diagnostic}")
async def get_diagnostic(services: Services, caller: Caller, diagnostic: int) -> types.Diagnostic:
    return await services.diagnostics.get_diagnostic(caller, diagnostic)


@router.post("/diagnostics/{diagnostic}/stop", needs_token=True)
async def stop_diagnostic(
    services: Services, caller: Caller, diagnostic: int, body: Stop | None = None
) -> types.Diagnostic:
    """Answers once its workers are gone. This also gives up a lease."""
    return await services.diagnostics.stop_diagnostic(caller, diagnostic, body or Stop())


@router.get("/leases")
async def list_leases(services: Services, caller: Caller) -> list[types.Lease]:
    return await services.diagnostics.list_leases(caller)


@router.post("/leases", status_code=201, needs_token=True)
async def take_lease(services: Services, caller: Caller, body: NewLease) -> types.Lease:
    """Reserves the node for a diagnostic of many. The lease's id is also that of this node's report."""
    return await services.diagnostics.take_lease(caller, body)


@router.post("/leases/{lease}/renew", needs_token=True)
async def renew_lease(services: Services, caller: Caller, lease: int) -> types.Lease:
    return await services.diagnostics.renew_lease(caller, lease)


@router.post("/leases/{lease}/start", needs_token=True)
async def start_lease(services: Services, caller: Caller, lease: int, body: Start) -> types.Lease:
    """The first node starts first. Its renewals soon have the rendezvous that the others start with."""
    return await services.diagnostics.start_lease(caller, lease, body)


@router.post("/leases/{lease}/finish", needs_token=True)
async def finish_lease(services: Services, caller: Caller, lease: int, body: Verdict) -> types.Diagnostic:
    """Once it has measured: adds what the comparison of all nodes holds against this one, and frees the node."""
    return await services.diagnostics.finish_lease(caller, lease, body)

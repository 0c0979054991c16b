"""Reports from the ledger."""

from math import inf

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal, require_range
from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.modules.ledger import Question
from hostengine.services.budgets import Budgets
from hostengine.services.callers import Caller
from hostengine.services.gate import Gate
from hostengine.services.rights import sees_all_names
from hostengine.services.service import Service

LATEST = 10**11  # A later time is one in milliseconds.
REST = 2  # A report keeps its place this many times as long as it took, which leaves the file time for its writes.


class UsageService(Service):
    def __init__(self, engine: Engine, modules: Modules, budgets: Budgets) -> None:
        super().__init__(engine, modules, budgets)
        self._reports = Gate(2, limits.QUEUE_S, "reports")

    async def get_usage(self, caller: Caller, by: str, since: float | None, until: float | None) -> list[types.Usage]:
        for name, time in (("since", since), ("until", until)):
            require_range(f"{name}, in Unix seconds,", time or 0, -LATEST, LATEST)
        since = -inf if since is None else since
        until = inf if until is None else until
        if since >= until:
            raise Refusal(Code.INVALID, "since must be before until")
        question = Question(by, since, until, sees_all_names(caller, self._modules.tenants.settings), caller.uid)
        async with self._reports.place(caller.share, REST):
            return await self._modules.ledger.report(question)

"""The totals on /metrics, of which there is a bounded number."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from hostengine.modules.ledger.accounts import GAP, KEYS, OTHER, Account, Entry, Usage

MAX_NAMES = 50  # For each of KEYS.
FORGOTTEN_S = 900  # Long enough for a scrape to take a name's last value.


class Counters:
    """What has been added to a total never moves to another, so that none falls."""

    def __init__(self) -> None:
        self.totals: dict[str, dict[str, Usage]] = {by: defaultdict(Usage) for by in KEYS}
        self._charged_at: dict[str, dict[str, float]] = {by: {} for by in KEYS}  # Of the names that have a total.

    def add(self, entries: Mapping[Account, Entry], shown: Collection[str], now: float) -> None:
        """Only those of KEYS that are `shown` have names."""
        for column, by in enumerate(KEYS):
            self._forget(by, now if by in shown else float("inf"))
            totals = self.totals[by]
            for account, entry in entries.items():
                totals[self._label(by, str(account[column]), by in shown, now)].add(entry.usage)

    def _label(self, by: str, key: str, is_shown: bool, now: float) -> str:
        if key.startswith("("):
            return f"{GAP})" if key.startswith(GAP) else key
        names = self._charged_at[by]
        if not is_shown or (key not in names and len(names) >= MAX_NAMES):
            return OTHER
        names[key] = now
        return key

    def _forget(self, by: str, now: float) -> None:
        names = self._charged_at[by]
        for name in [name for name, charged_at in names.items() if now - charged_at > FORGOTTEN_S]:
            del names[name]
            del self.totals[by][name]

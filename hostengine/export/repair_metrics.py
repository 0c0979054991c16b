"""The hostengine_* series of repairs. An engine without --scheduler has none."""

from collections import Counter

from hostengine.export.metrics import Metrics
from hostengine.export.module_metrics import Scrape
from hostengine.export.text import Rows, true_if
from hostengine.modules.repair import REPAIRS, Hindrance
from hostengine.workflows.stored import Progress

METRICS = Metrics[Scrape]()


@METRICS.add("How many of the last 100 repairs are in each state.", "state", "dry_run")
def repairs(scrape: Scrape) -> Rows:
    if scrape.modules.repairs:
        stored = scrape.node.definitions.rows(REPAIRS).values()
        counts = Counter({(state, False): 0 for state in Progress})
        counts.update((each.state, each.data.is_dry_run) for each in stored)
        yield from ((state, true_if(is_dry_run), count) for (state, is_dry_run), count in counts.items())


@METRICS.add("1 while a repair keeps the node from new work, also one that has failed or was cancelled.")
def repair_holds_node(scrape: Scrape) -> Rows:
    if scrape.modules.repairs:
        yield (int(scrape.modules.repairs.holds_node),)


@METRICS.add("1 for each GPU that a repair keeps from new work, while the others go on.", "pci_bus_id")
def repair_isolated_gpu(scrape: Scrape) -> Rows:
    current = scrape.modules.repairs.current if scrape.modules.repairs else None
    if current:
        yield from ((card.bus_id, 1) for card in current.data.cards)


@METRICS.add("1 while a repair gets no further without a person, for this reason.", "reason")
def repair_needs_person(scrape: Scrape) -> Rows:
    """The reasons are those of `needs_person` in the API. `failed` and `cancelled` last while something is kept out."""
    if not scrape.modules.repairs:
        return
    current = scrape.modules.repairs.current
    found = current and (current.outcome or current.data.hindrance)
    yield from ((reason, int(reason is found)) for reason in (*Hindrance, Progress.FAILED, Progress.CANCELLED))


@METRICS.add("1 while the scheduler does not answer, or refuses.", "scheduler")
def scheduler_failing(scrape: Scrape) -> Rows:
    """It is asked only when there is something to do, so 0 does not show that it would answer."""
    drains = scrape.modules.drains
    if drains:
        yield drains.scheduler.name, int(drains.error is not None)

"""How a hostengine_* metric is declared. The scrape and docs/reference/metrics.md are both made from that."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from hostengine.core.inventory import Gpu
from hostengine.export.text import Rows, family, labelled

GPU = ("gpu", "UUID")

Subject = TypeVar("Subject")
Read = Callable[[Subject], Rows | float]  # A metric without labels is just its number.


def of_gpu(gpu: Gpu | None) -> tuple[int | None, str | None]:
    """The values of the labels in GPU. A series about the node has neither."""
    return (gpu.id, gpu.uuid or "") if gpu else (None, None)


class Metric(NamedTuple, Generic[Subject]):
    name: str
    type: str
    help: str
    labels: tuple[str, ...]
    read: Read[Subject]

    def render(self, subject: Subject) -> str:
        found = self.read(subject)
        samples = [("", found)] if isinstance(found, int | float) else labelled(self.labels, found)
        return family(self.name, self.type, self.help, samples)


class Metrics(list[Metric[Subject]]):
    def add(self, help: str, *labels: str) -> Callable[[Read[Subject]], Read[Subject]]:
        """The function names the metric, `_total` makes it a counter, and its docstring adds to the reference."""

        def register(read: Read[Subject]) -> Read[Subject]:
            kind = "counter" if read.__name__.endswith("_total") else "gauge"
            self.append(Metric(f"hostengine_{read.__name__}", kind, help, labels, read))
            return read

        return register

"""The text of /metrics, kept until something that it shows has changed."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hostengine.core.entity import GPU
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES
from hostengine.engine import Engine
from hostengine.export import (
    check_metrics,
    counters,
    engine_metrics,
    fabric_metrics,
    module_metrics,
    port_metrics,
    process,
    repair_metrics,
    tenant_metrics,
    usage_metrics,
)
from hostengine.export.computed import HEALTH, Computed
from hostengine.export.metrics import Metrics
from hostengine.export.pods import API_SERVER_S, Pods
from hostengine.export.polled import Polled
from hostengine.export.series import Series
from hostengine.export.settings import ExportSettings
from hostengine.export.slurm import JobLabels
from hostengine.export.text import Rows, family
from hostengine.modules import Modules

log = logging.getLogger(__name__)

RELOAD_S = 2
SETTLE_S = 0.2
OTHERS_INTERVAL_S = 5  # At least, for entities that are not GPUs. A port's counters are a call to its firmware.
MAX_AGE_S = 1  # Windows, labels and drills also change with time alone.

METRICS = Metrics["Page"]()


class Page(Module):
    part = "module/metrics"

    def __init__(
        self, engine: Engine, modules: Modules, settings: ExportSettings, first: counters.Counters, host_root: Path
    ) -> None:
        node = engine.node
        self._engine = engine
        self._modules = modules
        self._settings = settings
        self._computed = Computed(node, modules.health, settings)
        self._pods = Pods(node, settings, self._outdate)
        self._jobs = JobLabels(node, settings, self._outdate, host_root)
        modules.tenants.allocators += [each.allocations for each in (self._pods, self._jobs) if each.sources]
        if settings.config_map:
            read = partial(counters.load_config_map, *settings.config_map)
            self._file = Polled("counters", read, API_SERVER_S, self._reloaded, first)
        else:
            read = partial(counters.load, settings.counters or counters.DEFAULT_FILE)
            self._file = Polled("counters", read, RELOAD_S, self._reloaded, first, SETTLE_S)
        self.sources: list[Polled[Any]] = [self._file] if settings.counters or settings.config_map else []
        self.sources += [*self._pods.sources, *self._jobs.sources]
        self._complaints: list[str] = []
        self._failures = 0
        self._text = b""
        self._rendered_from: object = None
        self._fresh_until = 0.0
        self._adopt(first)
        node.modules += [self._computed, self]

    def text(self) -> bytes:
        engine = self._engine
        now = time.monotonic()
        facts = (
            engine.node.revision,
            engine.streams,
            engine.state_writer.trouble,
            engine.state_writer.database.set_aside,
        )
        if facts != self._rendered_from or now >= self._fresh_until:
            self._text = "".join(map(self._guarded, self._families(now))).encode(errors="replace")
            self._rendered_from = facts
            self._fresh_until = min(now + MAX_AGE_S, engine.node.cache.next_expiry(now))
        return self._text

    def reload(self) -> None:
        for source in self.sources:
            source.hurry()

    def required_watches(self) -> Iterator[LiveWatch]:
        rows = (*self._counters.metrics, *self._counters.labels)
        fields = [row.field for row in rows if row.field]
        yield LiveWatch(tuple(field.id for field in fields if GPU in field.kinds), self._settings.interval_s)
        of_others = (*port_metrics.FIELDS, *(field.id for field in fields if GPU not in field.kinds))
        yield LiveWatch(of_others, max(self._settings.interval_s, OTHERS_INTERVAL_S))
        if self._pods.shares_gpus:
            yield LiveWatch((PROCESSES.id,), self._settings.interval_s)

    def evaluate(self, now: float) -> None:
        if self._jobs.sources:
            self._jobs.resolve()
            for complaint in set(self._jobs.complaints) - set(self._complaints):
                log.warning("%s", complaint)
            self._complaints = self._jobs.complaints

    def _outdate(self) -> None:
        self._fresh_until = 0
        self.evaluate(time.monotonic())

    def _adopt(self, chosen: counters.Counters) -> None:
        self._counters = chosen
        self._computed.names = {row.name for row in chosen.metrics}
        self._modules.health.watch_all(HEALTH, HEALTH in self._computed.names)
        for warning in chosen.warnings:
            log.warning("%s", warning)

    def _reloaded(self) -> None:
        if self._file.error:
            notice = Notice("counters_refused", f"the earlier counters stay: {self._file.error}")
        else:
            self._adopt(self._file.value or self._counters)
            origin = "the ConfigMap" if self._settings.config_map else self._settings.counters
            notice = Notice("counters_reloaded", f"{origin} has {len(self._counters.metrics)} metrics")
        self._engine.node.notices.append(notice)
        self._engine.refresh()

    def _families(self, now: float) -> Iterator[Callable[[], str]]:
        engine = self._engine
        scrape = module_metrics.Scrape(self._engine.node, self._modules, now)
        pod_uid_of = self._modules.tenants.pod_uid_of
        hostname = engine.about.hostname
        series = Series(engine.node, self._settings, self._counters, hostname, self._pods, self._jobs, now, pod_uid_of)
        yield from (partial(self._counter, row, series, now) for row in self._counters.metrics)
        yield from (partial(metric.render, engine) for metric in engine_metrics.METRICS)
        yield from (partial(metric.render, scrape) for metric in module_metrics.METRICS)
        yield from (partial(metric.render, scrape) for metric in check_metrics.METRICS)
        yield from (partial(metric.render, engine.node) for metric in fabric_metrics.METRICS)
        yield from (partial(metric.render, scrape) for metric in port_metrics.METRICS)
        yield from (partial(metric.render, scrape) for metric in repair_metrics.METRICS)
        yield from (partial(metric.render, self._modules.ledger) for metric in usage_metrics.METRICS)
        yield from (partial(metric.render, scrape) for metric in tenant_metrics.METRICS)
        yield from (partial(metric.render, self) for metric in METRICS)
        yield process.render

    def _counter(self, row: counters.Counter, series: Series, now: float) -> str:
        samples = series.of_field(row.field) if row.field else self._computed.samples(row.name, series, now)
        return family(row.name, row.type, row.help, samples)

    def _guarded(self, render: Callable[[], str]) -> str:
        with self._engine.node.parts.running(self.part):
            return render()
        self._failures += 1
        return ""

    @METRICS.add("1 while a file or a source of labels cannot be used.", "source")
    def source_failing(self) -> Rows:
        """`counters`, `web_config`, `kubelet`, `api_server`, `resource_slices`, `pod_processes` or `job_mapping`."""
        for source in self.sources:
            has_complaints = self._complaints and source in self._jobs.sources
            yield source.name, 1 if source.error or has_complaints else 0
        if self._pods.shares_gpus:
            yield "pod_processes", 1 if self._modules.tenants.blind_spot else 0

    @METRICS.add("Metrics left out of a scrape by an error.")
    def render_failures_total(self) -> int:
        return self._failures

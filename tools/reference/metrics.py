"""From the default counters file, and the declarations in hostengine/export."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from hostengine.export import (
    check_metrics,
    counters,
    engine_metrics,
    fabric_metrics,
    module_metrics,
    page,
    port_metrics,
    process,
    repair_metrics,
    tenant_metrics,
    usage_metrics,
)
from hostengine.export.metrics import Metric
from tools.reference.markdown import code, prose, table

INTRODUCTION = """\
# Metric reference

[Metrics](../metrics.md) says when a series is left out, and lists the labels that every `DCGM_*` series has."""
COMPUTED = """\
These are exported once [a counters file](../exporter.md#the-counters-file) names them, as gauges unless it says
otherwise."""
OWN = """\
These are exported whatever the counters file says, while they have any series. `injected` and `acknowledged` are
`"true"` on the series of a drill and of an acknowledged incident, and absent from the others."""


def blocks() -> Iterator[str]:
    default = counters.load(counters.DEFAULT_FILE)
    yield INTRODUCTION
    yield "## The default counters"
    yield "A counters file can name any other [field](fields.md) in their place. A `label` joins every `DCGM_*` series."
    rows = [(code(row.name), row.type, prose(row.help)) for row in (*default.metrics, *default.labels)]
    yield table(["Name", "Type", "Meaning"], rows)

    yield "## Computed counters"
    yield COMPUTED
    rows = [(code(name), code(*labels), prose(help)) for name, (help, labels) in counters.COMPUTED.items()]
    yield table(["Name", "Further labels", "Meaning"], rows)

    yield "## The engine's own"
    yield OWN
    metrics: list[Metric[Any]] = [
        *engine_metrics.METRICS,
        *module_metrics.METRICS,
        *check_metrics.METRICS,
        *fabric_metrics.METRICS,
        *port_metrics.METRICS,
        *repair_metrics.METRICS,
        *usage_metrics.METRICS,
        *tenant_metrics.METRICS,
        *page.METRICS,
    ]
    metrics.sort(key=lambda metric: metric.name)
    yield table(["Name", "Type", "Labels", "Meaning"], map(_row, metrics))

    yield "## The engine's process"
    families = text_string_to_metric_families(process.render())
    rows = [(code(family.samples[0].name), family.type, prose(family.documentation)) for family in families]
    yield table(["Name", "Type", "Meaning"], sorted(rows))


def _row(metric: Metric[Any]) -> list[str]:
    return [code(metric.name), metric.type, code(*metric.labels), prose(metric.help, metric.read.__doc__)]

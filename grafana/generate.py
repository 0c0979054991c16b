"""Writes the dashboards in dashboards/. Run it after a change: a test compares the two."""

from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).with_name("dashboards")
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
NODE_UID = "hostengine-node"
COLOURS = {"ok": "green", "attached": "green", "detached": "blue", "waiting": "orange", "lost": "red", "hung": "purple"}
GPU, INSTANCE = "GPU {{gpu}}", "GPU {{gpu}} {{GPU_I_PROFILE}} {{GPU_I_ID}}"
SUBJECT = {"gpu": "GPU", "entity": "Other entity"}


def query(expression: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend).ref_id("A")


def mapping(texts: dict[str, tuple[str, str]]) -> list[models.ValueMapping]:
    return [models.ValueMap({key: models.ValueMappingResult(text, colour) for key, (text, colour) in texts.items()})]


def number(title: str, expression: str, *, is_bad: bool = False) -> stat.Panel:
    steps = (
        [models.Threshold(None, "green"), models.Threshold(1, "red")] if is_bad else [models.Threshold(None, "text")]
    )
    return (
        stat.Panel()
        .title(title)
        .with_target(query(expression).instant())
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .span(4)
        .height(4)
    )


def graph(title: str, expression: str, unit: str, legend: str = GPU) -> timeseries.Panel:
    listed = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    return (
        timeseries.Panel()
        .title(title)
        .with_target(query(expression, legend))
        .unit(unit)
        .min(0)
        .legend(listed.placement(styles.LegendPlacement.BOTTOM))
        .span(8)
        .height(8)
    )


def listing(title: str, expression: str, columns: dict[str, str], empty: str, span: int = 12) -> table.Panel:
    """`columns` are the labels to show, with their headings. Value is the series' own."""
    order = {"indexByName": dict(zip(columns, count(), strict=False)), "renameByName": columns}
    link = {"title": "Open the node", "url": f"/d/{NODE_UID}?var-instance=${{__value.text}}&${{datasource:queryparam}}"}
    return (
        table.Panel()
        .title(title)
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(
            models.DataTransformerConfig("filterFieldsByName", options={"include": {"names": [*columns]}})
        )
        .with_transformation(models.DataTransformerConfig("organize", options=order))
        .override_by_name("Node", [models.DynamicConfigValue("links", [link])])
        .no_value(empty)
        .span(span)
        .height(8)
    )


def timeline(
    title: str, expression: str, legend: str, texts: list[tuple[str, str]], height: int
) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .with_target(query(expression, legend))
        .mappings(mapping({str(code): text for code, text in enumerate(texts)}))
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED))
        .merge_values(True)
        .span(12)
        .height(height)
    )


def states(title: str, metric: str, by: str, legend: str, names: list[str], height: int) -> statetimeline.Panel:
    """Each state is a series of its own, which a timeline needs as one number."""
    coded = " or ".join(f'({metric}, state="{name}"}} == 1) * {code}' for code, name in enumerate(names))
    return timeline(title, f"max by ({by}) ({coded})", legend, [(name, COLOURS[name]) for name in names], height)


def new_xids(scope: str, span: str) -> str:
    """A counter appears with its first XID, which increase() would miss."""
    total = f"hostengine_xid_total{{{scope}}}"
    before = f"last_over_time({total}[15m] offset {span})"  # Over a failed scrape too.
    return f"(({total} - ({before} <= {total} or {total} * 0)) > 0)"


def board(title: str, uid: str, variable: dashboard.QueryVariable, scope: str, panels: list) -> dashboard.Dashboard:
    detached = f'hostengine_gpu_state{{{scope}, state="detached"}}'
    before = f"last_over_time({detached}[15m] offset $__interval)"
    marks = {
        "Detach": (f"{detached} > {before}", "blue", "GPU {{gpu}} detached"),
        "Attach": (f"({detached} == 0 unless {before} == 0) + 1", "green", "GPU {{gpu}} attached"),
        "XID": (new_xids(scope, "$__interval"), "red", "XID {{xid}} on GPU {{gpu}}"),
    }
    made = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["hostengine"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
        .with_variable(variable.datasource(SOURCE).refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED))
    )
    for name, (expression, colour, text) in marks.items():
        mark = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True).icon_color(colour)
        made.annotation(mark.expr(expression).step("15s").title_format(text).text_format("{{instance}}"))
    for panel_id, panel in enumerate(panels, 1):
        made.with_panel(panel.id(panel_id).datasource(SOURCE))
    return made


def fleet() -> dashboard.Dashboard:
    scope = 'job=~"$job"'
    node, version = {"instance": "Node"}, "DCGM_FI_DRIVER_VERSION"
    temperature = f"max by (instance) (DCGM_FI_DEV_GPU_TEMP{{{scope}}})"
    silent = f'label_replace(up{{{scope}}} == 0, "state", "engine is down", "", "")'
    panels = [
        number("Nodes", f"count(up{{{scope}}})"),
        number("Nodes that do not answer", f"sum(1 - up{{{scope}}})", is_bad=True),
        number("GPUs that report", f'sum(hostengine_gpu_state{{{scope}, state="ok"}})'),
        number("Lost or hung", f'sum(hostengine_gpu_state{{{scope}, state=~"lost|hung"}})', is_bad=True),
        number("Missing", f"sum(hostengine_missing_gpus{{{scope}}})", is_bad=True),
        number("Detached", f'sum(hostengine_gpu_state{{{scope}, state="detached"}})'),
        listing(
            "What needs attention, and why",
            f"hostengine_finding{{{scope}}}",
            node | SUBJECT | {"pci_bus_id": "Slot", "severity": "Severity", "rule": "Why", "advice": "What to do"},
            "-",
            span=24,
        ),
        listing(
            "Nodes without a driver or an engine",
            f'hostengine_driver_state{{{scope}, state!="attached"}} == 1 or {silent}',
            node | {"state": "State"},
            "None",
            span=8,
        ),
        listing(
            "Nodes whose health is not watched",
            f'hostengine_driver_state{{{scope}, state="attached"}} == 1 unless on (job, instance) hostengine_health',
            node,
            "None",
            span=8,
        ),
        listing(
            "XIDs in the last hour",
            new_xids(scope, "1h"),
            node | {"gpu": "GPU", "xid": "XID", "Value": "Times"},
            "None",
            span=8,
        ),
        graph("Utilisation", f"avg(max by (instance, gpu) (DCGM_FI_DEV_GPU_UTIL{{{scope}}}))", "percent", "mean"),
        graph("Power", f"sum(max by (instance, gpu) (DCGM_FI_DEV_POWER_USAGE{{{scope}}}))", "watt", "all GPUs"),
        graph("The hottest nodes", f"topk(5, {temperature})", "celsius", "{{instance}}"),
        listing(
            "Driver versions",
            f"count by ({version}) (max by (instance, {version}) (DCGM_FI_DEV_GPU_TEMP{{{scope}}}))",
            {version: "Version", "Value": "Nodes"},
            "-",
        ),
        graph("Active ports", f"sum(hostengine_port_up{{{scope}}})", "short", "all nodes"),
        graph(
            "Other entities with an incident",
            f"sum by (kind) (hostengine_entity_health{{{scope}}} > bool 0)",
            "short",
            "{{kind}}",
        ),
    ]
    jobs = dashboard.QueryVariable("job").label("Job").query("label_values(hostengine_info, job)")
    return board("GPU fleet", "hostengine-fleet", jobs.multi(True).include_all(True), scope, panels)


def node() -> dashboard.Dashboard:
    scope = 'instance="$instance"'

    def of(field: str) -> str:
        """Pods and jobs give a GPU several series, and new ones."""
        return f"max by (gpu, GPU_I_PROFILE, GPU_I_ID) (DCGM_FI_{field}{{{scope}}})"

    def hourly(counter: str) -> str:
        return f"max by (entity) (increase(DCGM_FI_DEV_PORT_{counter}_TOTAL{{{scope}}}[1h]))"

    def health_of(kinds: str) -> str:
        return f"max by (entity) (hostengine_entity_health{{{scope}, {kinds}}})"

    flags = {"acknowledged": "Acknowledged", "injected": "Drill"}
    verdicts = [("healthy", "green"), ("warning", "orange"), ("failure", "red")]
    panels = [
        states("GPUs", f"hostengine_gpu_state{{{scope}", "gpu", GPU, ["ok", "detached", "lost", "hung"], 8),
        timeline("Health", f"max by (gpu) (hostengine_health{{{scope}}})", GPU, verdicts, 8),
        states(
            "Driver",
            f"hostengine_driver_state{{{scope}",
            "instance",
            "driver",
            ["attached", "detached", "waiting", "hung"],
            8,
        ),
        listing(
            "Incidents",
            f"hostengine_health_incident{{{scope}}}",
            SUBJECT | {"severity": "Severity", "rule": "Why", "cause": "Follows from"} | flags,
            "-",
        ),
        timeline("Switches, ports, CPUs and checks", health_of('kind!="pci"'), "{{entity}}", verdicts, 12),
        timeline("PCIe links", health_of('kind="pci"'), "{{entity}}", verdicts, 12),
        graph("Utilisation", of("DEV_GPU_UTIL"), "percent"),
        graph("Memory in use", of("DEV_FB_USED"), "mbytes", INSTANCE),
        graph("Tensor activity", of("PROF_PIPE_TENSOR_ACTIVE"), "percentunit", INSTANCE),
        graph("Power", of("DEV_POWER_USAGE"), "watt"),
        graph("Temperature", of("DEV_GPU_TEMP"), "celsius"),
        graph("SM clock", f"{of('DEV_SM_CLOCK')} * 1e6", "hertz"),
        graph("PCIe traffic", f"{of('PROF_PCIE_RX_BYTES')} + {of('PROF_PCIE_TX_BYTES')}", "Bps"),
        graph("NVLink traffic", of("DEV_NVLINK_BANDWIDTH_TOTAL"), "MBs"),
        graph("Port rates", f"max by (entity) (DCGM_FI_DEV_PORT_RATE{{{scope}}})", "Gbits", "{{entity}}"),
        graph("Port drops in the last hour", hourly("LINK_DOWNED"), "short", "{{entity}}"),
        graph("Port symbol errors in the last hour", hourly("SYMBOL_ERROR"), "short", "{{entity}}"),
        graph("Sampling lag", f"hostengine_sampling_lag_seconds{{{scope}}}", "s"),
    ]
    nodes = dashboard.QueryVariable("instance").label("Node").query("label_values(hostengine_info, instance)")
    return board("GPU node", NODE_UID, nodes, scope, panels)


def usage() -> dashboard.Dashboard:
    scope = 'job=~"$job"'

    def of_tenants(series: str, by: str) -> str:
        """Without the time that nobody had, which the figures at the top show."""
        return f'hostengine_usage_{series}_total{{{scope}, by="{by}", key!~"[(](idle|gap)[)]"}}'

    def total(series: str, by: str, per: float) -> str:
        return f"sum by (key) (increase({of_tenants(series, by)}[$__range])) / {per:.0f}"

    def hours(keys: str) -> str:
        rows = f'hostengine_usage_gpu_seconds_total{{{scope}, by="user", {keys}}}'
        return f"sum(increase({rows}[$__range])) / 3600"

    def rate(series: str, by: str) -> str:
        return f"sum by (key) (rate({of_tenants(series, by)}[$__rate_interval]))"

    panels = [
        number("GPU-hours held", hours('key!~"[(](idle|gap)[)]"')).span(8).decimals(1),
        number("GPU-hours free", hours('key="(idle)"')).span(8).decimals(1),
        number("GPU-hours not measured", hours('key="(gap)"') + " or vector(0)").span(8).decimals(1),
    ]
    for by in ("user", "namespace"):
        name = {"key": by.title()}
        panels += [
            graph(f"GPUs held, by {by}", rate("gpu_seconds", by), "short", "{{key}}"),
            graph(f"GPUs busy, by {by}", rate("busy_seconds", by), "short", "{{key}}"),
            graph(f"Power, by {by}", rate("energy_joules", by), "watt", "{{key}}"),
            listing(f"Held, by {by}", total("gpu_seconds", by, 3600), name | {"Value": "GPU-hours"}, "-", 8),
            listing(f"Busy, by {by}", total("busy_seconds", by, 3600), name | {"Value": "GPU-hours"}, "-", 8),
            listing(f"Energy, by {by}", total("energy_joules", by, 3.6e6), name | {"Value": "kWh"}, "-", 8),
        ]
    holder = {f"tenant_{name}": name.title() for name in ("user", "program", "job", "namespace", "pod")}
    idle = f"hostengine_gpu_held_idle_seconds{{{scope}}} / 3600"
    columns = {"instance": "Node", "gpu": "GPU"} | holder | {"Value": "Hours"}
    panels.append(listing("Held and idle", idle, columns, "-", span=24))
    jobs = dashboard.QueryVariable("job").label("Job").query("label_values(hostengine_info, job)")
    return board("GPU usage", "hostengine-usage", jobs.multi(True).include_all(True), scope, panels).time(
        "now-7d", "now"
    )


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (fleet, node, usage)}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)

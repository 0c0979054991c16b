"""The hostengine_* series: what the engine knows of the GPUs, the driver and itself."""

from collections.abc import Iterator

from dcgmi_py import __version__
from hostengine.core import problems
from hostengine.core.fields import FIELDS
from hostengine.core.messages import VERSION_MISMATCH
from hostengine.core.node import PULSE
from hostengine.core.states import DriverState, GpuState
from hostengine.engine import Engine
from hostengine.export.text import family, labels, of_gpu


def render(engine: Engine) -> Iterator[str]:
    node, status = engine.node, engine.node.supervisor.status
    gpus = node.inventory.gpus.values()
    simulated = str(engine.about.simulated).lower()
    yield family(
        "hostengine_info",
        "gauge",
        "The engine's version, and whether its GPUs are simulated.",
        [(labels(version=__version__, simulated=simulated), 1)],
    )
    yield family(
        "hostengine_driver_state",
        "gauge",
        "1 for the state that the driver is in.",
        ((labels(state=state), int(state is status.state)) for state in DriverState),
    )
    yield family(
        "hostengine_gpu_state",
        "gauge",
        "1 for the state that the GPU is in.",
        ((of_gpu(gpu, state=state), int(state is gpu.state)) for gpu in gpus for state in GpuState),
    )
    yield family(
        "hostengine_xid_total",
        "counter",
        "XIDs that the GPU has raised.",
        ((of_gpu(gpu, xid=code), count) for (gpu, code), count in node.xids.counts.items()),
    )
    yield family(
        "hostengine_sampling_lag_seconds",
        "gauge",
        "Time from when the latest readings were due until they had been made.",
        (
            (of_gpu(g), round(node.lags[g.binding], 6))
            for g in gpus
            if g.state is GpuState.OK and g.binding in node.lags
        ),
    )
    yield family(
        "hostengine_last_sample_time_seconds",
        "gauge",
        "When the GPU was last read, in Unix seconds.",
        (
            (of_gpu(g), round(node.sampled_at(g, PULSE.fields[0]) + node.clock_offset, 3))
            for g in gpus
            if g.binding in node.lags and node.sampled_at(g, PULSE.fields[0]) > 0
        ),
    )
    yield family(
        "hostengine_dropped_values_total",
        "counter",
        "Values dropped for being outside the field's valid range.",
        ((labels(field=FIELDS[field].metric), count) for field, count in node.cache.dropped.items()),
    )
    restarts, damaged = max(0, node.supervisor.starts - 1), len(engine.keeper.database.set_aside)
    reasons = (status.reason, *(problem.message for problem in node.problems))
    is_mismatched = any(VERSION_MISMATCH in (reason or "") for reason in reasons)
    for name, kind, help, value in (
        ("driver_version_mismatch", "gauge", "1 while the library does not match the module.", int(is_mismatched)),
        ("start_time_seconds", "gauge", "When the engine started, in Unix seconds.", engine.about.started),
        ("missing_gpus", "gauge", "GPUs that should be here and are not.", problems.missing_gpus(node.problems)),
        ("driver_restarts_total", "counter", "Driver processes started after the first.", restarts),
        ("history_bytes", "gauge", "Memory that the samples in histories take.", node.cache.history_bytes),
        ("streams", "gauge", "Open sample and event streams.", engine.streams),
        (
            "kernel_log_readable",
            "gauge",
            "1 while XIDs are read from the kernel log.",
            int(not engine.kernel_log.error),
        ),
        ("store_failing", "gauge", "1 while the database refuses writes.", int(bool(engine.keeper.error))),
        ("store_damaged_files", "gauge", "Damaged databases set aside in the state folder.", damaged),
    ):
        yield family(f"hostengine_{name}", kind, help, [("", value)])

"""The hostengine_* series: what the engine knows of the GPUs, the driver and itself."""

from dcgmi_py import __version__
from hostengine.core import problems
from hostengine.core.entity import State
from hostengine.core.fields import FIELDS
from hostengine.core.node import BASIC_WATCH
from hostengine.core.states import DriverState
from hostengine.core.xids import MEANINGS
from hostengine.engine import Engine
from hostengine.export.metrics import GPU, Metrics, of_gpu
from hostengine.export.text import Rows

METRICS = Metrics[Engine]()
FATAL_XIDS = [code for code, meaning in MEANINGS.items() if meaning.severity == "failure"]


@METRICS.add("The engine's version, and whether its GPUs are simulated.", "version", "simulated")
def info(engine: Engine) -> Rows:
    yield __version__, str(engine.about.simulated).lower(), 1


@METRICS.add("1 for the state that the driver is in.", "state")
def driver_state(engine: Engine) -> Rows:
    """The other states are 0."""
    current = engine.node.supervisor.status.state
    return ((state, int(state is current)) for state in DriverState)


@METRICS.add("1 for the state that the GPU is in.", *GPU, "state")
def gpu_state(engine: Engine) -> Rows:
    """The other states are 0. A detached GPU has these too. After a restart, a GPU has none until it has been tried."""
    gpus = engine.node.inventory.gpus.values()
    return ((*of_gpu(gpu), state, int(state is gpu.state)) for gpu in gpus for state in State)


@METRICS.add("XIDs that the GPU has raised.", *GPU, "xid")
def xid_total(engine: Engine) -> Rows:
    """Every real one counts, also several between two scrapes. The fatal ones start at 0, for `increase()`."""
    node = engine.node
    zeros = {(gpu, code): 0 for gpu in node.inventory.attached for code in FATAL_XIDS}
    return ((*of_gpu(gpu), code, count) for (gpu, code), count in (zeros | node.xids.counts).items())


@METRICS.add("Time from when the latest readings were due until they had been made.", *GPU)
def sampling_lag_seconds(engine: Engine) -> Rows:
    node = engine.node
    for gpu in node.inventory.gpus.values():
        if gpu.state is State.OK and gpu.binding in node.lags:
            yield *of_gpu(gpu), round(node.lags[gpu.binding], 6)


@METRICS.add("When the GPU was last read, in Unix seconds.", *GPU)
def last_sample_time_seconds(engine: Engine) -> Rows:
    node = engine.node
    for gpu in node.inventory.gpus.values():
        time = node.sampled_at(gpu.entity, BASIC_WATCH.fields[0])
        if gpu.binding in node.lags and time > 0:
            yield *of_gpu(gpu), round(time + node.clock_offset, 3)


@METRICS.add("Values dropped for being outside the field's valid range.", "field")
def dropped_values_total(engine: Engine) -> Rows:
    return ((FIELDS[field].metric, count) for field, count in engine.node.cache.dropped.items())


@METRICS.add("1 while the library does not match the module.")
def driver_version_mismatch(engine: Engine) -> int:
    """That is the library on disk."""
    return int(engine.node.supervisor.has_version_mismatch)


@METRICS.add("When the engine started, in Unix seconds.", "node_name")
def start_time_seconds(engine: Engine) -> Rows:
    """By the name, the alerts know a pod that has taken another's place."""
    yield engine.about.hostname, engine.about.started


@METRICS.add("GPUs that should be here and are not.")
def missing_gpus(engine: Engine) -> int:
    """The slots without a card or with an unbound one, or the shortfall against `--expect-gpus` if that is larger."""
    return problems.missing_gpus(engine.node.problems)


@METRICS.add("Driver processes started after the first.")
def driver_restarts_total(engine: Engine) -> int:
    """Any reason counts, hotplug included."""
    return max(0, engine.node.supervisor.starts - 1)


@METRICS.add("Memory that the samples in histories take.")
def history_bytes(engine: Engine) -> int:
    return engine.node.cache.history_bytes


@METRICS.add("Open sample and event streams.")
def streams(engine: Engine) -> int:
    return engine.streams


@METRICS.add("Commands of DCGM's protocol that were not served, not allowed, or failed.", "command", "reason")
def dcgm_refusals_total(engine: Engine) -> Rows:
    """The reasons are `not_supported`, `ver_mismatch`, `function_not_found`, `module_not_loaded`, `no_permission` and
    `exception`. A command that DCGM lacks too is `unknown`."""
    return ((*labels, count) for labels, count in engine.dcgm_refusals.items())


@METRICS.add("1 while XIDs are read from the kernel log.")
def kernel_log_readable(engine: Engine) -> int:
    """At 0 they come from NVML alone."""
    return int(not engine.kernel_log.error)


@METRICS.add("Times since the boot that records of the kernel log were lost before they were read.")
def kernel_log_gaps_total(engine: Engine) -> int:
    return engine.node.definitions.boot.log_gaps


@METRICS.add("1 while the latest reload of --config was refused, or has left keys that need a restart.", "reason")
def config_outdated(engine: Engine) -> Rows:
    """The reasons are `refused` and `needs_restart`. There is no series without that flag."""
    status = engine.node.config_status
    if status:
        yield "refused", int(status.was_refused)
        yield "needs_restart", int(bool(status.needs_restart))


@METRICS.add("1 while the database refuses writes, or its disk does not answer.")
def store_failing(engine: Engine) -> int:
    return int(bool(engine.state_writer.trouble))


@METRICS.add("Damaged databases set aside in the state folder.")
def store_damaged_files(engine: Engine) -> int:
    return len(engine.state_writer.database.set_aside)


@METRICS.add("1 while a collector, module, rule or action works.", "part")
def part_success(engine: Engine) -> Rows:
    """It is 0 from an exception or a stall until the part has worked for 5 s, or an hour after a lost event."""
    parts = engine.node.parts
    return ((part, int(part not in parts.failures)) for part in sorted(parts.durations))


@METRICS.add("The time that the part took, in the last second in which it ran.", "part")
def part_duration_seconds(engine: Engine) -> Rows:
    return ((part, round(seconds, 6)) for part, seconds in sorted(engine.node.parts.durations.items()))

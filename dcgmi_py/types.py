"""The JSON of the REST API. The engine builds its answers and its OpenAPI document from these same types."""

import sys
from typing import Any, Literal, NotRequired

if sys.version_info >= (3, 12):
    from typing import TypedDict
else:
    from typing_extensions import TypedDict  # The engine's pydantic refuses 3.11's own.

Value = int | float | str


class Error(TypedDict):
    code: str
    message: str


class Driver(TypedDict):
    """`reason` is for people. `cause` is there for the reasons that a program may act on."""

    state: Literal["attached", "detached", "waiting", "hung"]
    version: str | None
    reason: str | None
    cause: NotRequired[Literal["starting", "version_mismatch"]]


class StepFailure(TypedDict):
    step: str
    code: str
    message: str


class Maintenance(TypedDict):
    """`note` is what the step waits for, and `trouble` the first thing that went wrong.

    Without `sees_processes`, the engine cannot finish it for a client that is killed. With a `services_obstacle`, the
    client has to stop and start the services itself, and to reset the GPUs in between if `restart_needs_reset`.
    """

    id: int
    state: Literal["waiting", "running", "done", "failed", "cancelled"]
    phase: Literal["preparing", "ready", "restoring", "restored", "over"]
    step: str
    note: str
    sees_processes: bool
    services: list[str]
    services_obstacle: str | None
    restart_needs_reset: bool
    failures: list[StepFailure]
    trouble: str | None


class Gpu(TypedDict):
    """`index` and `minor` are null while it is detached, and `uuid` until NVML has opened it."""

    id: int
    uuid: str | None
    pci_bus_id: str
    index: int | None
    minor: int | None
    name: str | None
    state: Literal["ok", "detached", "lost", "hung"]
    reason: str | None


class Slot(TypedDict):
    """A PCI slot that holds or held a GPU. `id` and `uuid` are those of the last one that NVML saw there."""

    pci_bus_id: str
    present: bool
    driver: str | None
    id: int | None
    uuid: str | None


class Problem(TypedDict):
    kind: str
    message: str
    pci_bus_id: str | None
    acknowledged: bool


class Node(TypedDict):
    """`socket` is the path of the API's Unix socket, as the engine sees it."""

    hostname: str
    engine_version: str
    engine_started: float
    socket: str | None
    simulated: bool
    expected_gpus: int
    missing_gpus: int
    problems: list[Problem]
    storage_error: str | None
    damaged_files: list[str]
    kernel_log_error: str | None


class EntityEntry(TypedDict):
    """`name` is KIND:KEY, and so is `parent`. A key may have `/` and `:` in it.

    `dcgm_number` is the N by which a switch also goes as nvswitch:N, and the ports of an adapter as cx:N.
    """

    name: str
    kind: str
    parent: str | None
    state: Literal["ok", "detached", "lost", "hung"]
    reason: str | None
    dcgm_number: int | None


class Lifetime(TypedDict):
    owner: NotRequired[int]  # The user who made it without the token.
    expires: NotRequired[float]  # When it is removed, if it was made without the token.
    temporary: NotRequired[bool]  # It ends with the connection that made it.


class Group(Lifetime):
    """`entities` are attached. `pending` wait for the driver, and go by UUID where they have no id."""

    id: int
    name: str
    entities: list[str]
    pending: list[str]
    removed: list[str]  # By a detach, and not added again since.


class Field(TypedDict):
    id: int
    name: str
    older_names: list[str]
    tag: str
    type: str
    unit: str
    help: str


class FieldGroup(Lifetime):
    id: int
    name: str
    fields: list[int]


class OnOneEntity(TypedDict, total=False):
    member: str  # In place of the group. A GPU goes by its UUID.


class Watch(Lifetime, OnOneEntity):
    id: int
    group: int
    fields: list[int]
    interval_s: float
    max_age_s: float


class Sample(TypedDict):
    time: float
    value: Value


class Reading(TypedDict):
    """Either a value, or the reason why there is none."""

    field: int
    value: Value | None
    reason: str | None
    injected: NotRequired[bool]


class Row(TypedDict):
    """For a MIG instance, `gpu` and `uuid` are those of its GPU. Other kinds of entity have neither."""

    entity: str
    gpu: int | None
    uuid: str | None
    readings: list[Reading]


class Round(TypedDict):
    """The newest values of `fields`, with a row for each attached GPU or MIG instance."""

    time: float
    fields: list[int]
    rows: list[Row]


class Tenant(TypedDict):
    """Who uses a GPU. `container` is its name in its pod, or else the start of its id."""

    uid: int | None
    user: str | None
    program: str | None
    job: str | None
    container: str | None
    pod: str | None
    namespace: str | None


class IdleGpu(TypedDict):
    """A GPU that has been held without any work for long. `hidden_tenants` counts those that the caller may not see."""

    gpu: int
    uuid: str | None
    idle_s: int
    tenants: list[Tenant]
    hidden_tenants: int


class Event(TypedDict):
    """`gpu` is the id that the GPU had at the time: ids are given afresh at each `engine_started`.

    A fault has the `tenants` that were on its GPU, if any. `hidden_tenants` counts those that the caller may not see.
    """

    seq: int
    time: float
    kind: str
    gpu: int | None
    uuid: str | None
    message: str
    data: dict[str, str | bool | int | float | None]
    tenants: NotRequired[list[Tenant]]
    hidden_tenants: NotRequired[int]


class Instance(TypedDict):
    """A MIG GPU instance or compute instance. Only the second has a `uuid` and an `nvml_compute_instance`."""

    entity: str
    parent: str
    gpu: int
    nvml_gpu_instance: int
    nvml_compute_instance: int | None
    profile: str
    uuid: str | None


class Injection(TypedDict):
    gpu: int
    field: int
    value: Value
    expires: float


class Acknowledgement(TypedDict):
    time: float
    note: str


class Incident(TypedDict):
    """`entity` is null for the node, and `gpu` for all but a GPU. `clears` says in words when it ends.

    `cause` is the id of the incident that explains it, which has no cause itself. It may be outside a group's report.
    `tenants` were on the GPU when it began, and `hidden_tenants` counts those that the caller may not see.
    """

    id: str
    entity: str | None
    gpu: int | None
    uuid: str | None
    system: str
    rule: str
    severity: Literal["warning", "failure"]
    remedy: Literal["none", "restart_service", "reset", "reboot", "service"]
    message: str
    action: str
    clears: str
    evidence: dict[str, Value]
    since: float
    injected: bool
    acknowledged: Acknowledgement | None
    cause: str | None
    tenants: list[Tenant]
    hidden_tenants: int


class Unchecked(TypedDict):
    gpu: int | None
    entity: NotRequired[str]  # Only for one that is no GPU.
    system: str
    rule: str | None
    reason: str


class HealthWatch(TypedDict):
    group: int
    systems: list[str]
    interval_s: float | None


class Health(TypedDict):
    """Acknowledged incidents are not among `incidents`, and do not count toward `overall`."""

    overall: Literal["healthy", "warning", "failure"]
    incidents: list[Incident]
    acknowledged: list[Incident]
    ignored: NotRequired[list[Incident]]  # By the configuration file. They do not count either.
    unchecked: list[Unchecked]
    gpus: list[int]
    systems: list[str]


class Expectation(TypedDict):
    expect: dict[str, dict[str, Any]]  # By kind.
    unread: list[str]  # What is left out, since it could not be read. For display only.


class Threshold(TypedDict):
    field: int | str
    above: NotRequired[float | None]
    below: NotRequired[float | None]


class IncidentCondition(TypedDict, total=False):
    """The incidents of either a `system` or a `rule`. `severity` is the least that counts, by default `warning`."""

    system: str
    rule: str
    severity: Literal["warning", "failure"]


class Conditions(TypedDict, total=False):
    """Each fires by itself. `health` is the least severity of any incident that violates the policy.

    With `xid_numbers` or `xid_classes`, only the XIDs that are in one of them count.
    """

    health: Literal["warning", "failure"] | None
    incidents: list[IncidentCondition]
    repair_needs_person: bool
    max_temperature_c: float | None
    max_power_w: float | None
    max_retired_pages: float | None
    double_bit_ecc: bool
    pcie_replays: bool
    nvlink_errors: bool
    xid: bool
    xid_numbers: list[int]
    xid_classes: list[Literal["failure", "warning", "application", "info"]]
    thresholds: list[Threshold]


class Action(TypedDict):
    """A webhook and a notify action have a `url`, which is shown only with the token. A program has a `name`.

    A program runs for a drill only with `rehearse`.
    """

    type: Literal["webhook", "notify", "program", "reset"]
    url: NotRequired[str | None]
    name: NotRequired[str]
    rehearse: NotRequired[bool]


class Delivery(TypedDict):
    """What became of a test message to one notify action. `detail` is for people."""

    service: str
    sent: bool
    detail: str


class Unarmed(TypedDict):
    """A condition that cannot fire on this GPU now, because its fields have no value.

    Any other entity is named by `entity`, and has a null `gpu`.
    """

    gpu: int | None
    entity: NotRequired[str]
    condition: str
    reason: str


class Policy(TypedDict):
    """A group without a policy has no conditions."""

    group: int
    gpus: list[int]
    conditions: Conditions
    actions: list[Action]
    clear_after_s: float | None
    unarmed: list[Unarmed]


class Settings(TypedDict, total=False):
    """Application clocks are [memory, SM] and locked clocks [lowest, highest]. [0, 0] restores the default."""

    persistence_mode: bool | None
    ecc_mode: bool | None
    power_limit_w: float | None
    application_clocks_mhz: list[int] | None
    compute_mode: Literal["default", "prohibited", "exclusive_process"] | None
    locked_clocks_mhz: list[int] | None


class Config(TypedDict):
    """`missing` has the reason for each current value that is null. `declared` are the configuration file's targets."""

    gpu: int
    target: Settings
    current: Settings
    missing: dict[str, str]
    drift: list[str]
    declared: list[str]
    reset_required: bool


class ConfigTarget(TypedDict):
    gpu: int
    uuid: str | None
    target: Settings


class Peer(TypedDict):
    """`path` is over PCIe, and `nvlinks` are this GPU's links that reach the peer. Null is "not known"."""

    gpu: int
    path: str | None
    nvlinks: list[int] | None


class NearAdapter(TypedDict):
    """An InfiniBand or RoCE adapter, as seen from one GPU. `path` is as for a peer. Null is "not known"."""

    name: str
    bus_id: str | None
    is_active: bool | None
    path: str | None
    acs_redirects: bool | None


class GpuDirect(TypedDict):
    """`reason` says why GPUDirect RDMA cannot work, or is slow. It needs `peermem` or `dma_buf`."""

    can_work: bool | None
    reason: str | None
    peermem: bool
    dma_buf: bool | None


class Topology(TypedDict):
    """`adapters` has the active ones first, and the nearest first. It is left out if sysfs does not answer."""

    gpu: int
    cpus: list[int] | None
    peers: list[Peer]
    adapters: NotRequired[list[NearAdapter]]
    gpudirect_rdma: NotRequired[GpuDirect]


class NearestAdapters(TypedDict):
    gpu: int
    adapters: list[NearAdapter]
    gpudirect_rdma: GpuDirect


class GroupTopology(TypedDict):
    gpus: list[int]
    cpus: list[int] | None
    numa_optimal: bool | None
    worst_path: str | None
    nearest_adapters: NotRequired[list[NearestAdapters]]


class NvLink(TypedDict):
    link: int
    state: Literal["up", "down", "disabled", "unknown"]
    switched: bool
    peer: int | None
    errors: dict[str, int]
    missing: dict[str, str]


class NvLinks(TypedDict):
    """`reason` says why there are no links. `errors` are those that the GPU counts over all of its links."""

    gpu: int
    links: list[NvLink]
    reason: str | None
    errors: list[Reading]


class NvLinkCount(TypedDict):
    """Either how many of a GPU's links are up, or the reason why that is not known."""

    gpu: int
    up: int | None
    reason: str | None


class Holder(TypedDict):
    """The keys that identify it are null for a caller who may not see them. `command` has no arguments."""

    pid: int
    gpus: list[int]
    devices: list[str]
    daemon: str | None  # Which of the driver's own daemons it is. Null for a job.
    command: str | None
    user: str | None
    unit: str | None
    container: str | None
    job: str | None
    pod: str | None
    namespace: str | None
    memory_bytes: int | None  # On all GPUs together.


class Holders(TypedDict):
    """`blind_spot` says why some processes may be missing."""

    processes: list[Holder]
    modules: list[str]
    blind_spot: str | None
    idle: list[IdleGpu]


class Selection(TypedDict):
    gpus: list[int]


class Reservation(TypedDict):
    """GPUs that are kept for a process or for a time, or a place in the queue for some.

    `uid`, `user` and `program` are null for a caller who may not see them, and where they are not known.
    """

    id: int
    state: Literal["held", "waiting"]
    gpus: list[int]
    uuids: list[str]
    count: int
    shared: bool
    place: int | None  # In the queue, from 1.
    reason: str | None  # Why it waits.
    pid: int | None
    uid: int | None
    user: str | None
    program: str | None
    since: float  # When it got its state.
    expires: float | None


class Profiling(TypedDict):
    paused: bool


class GpuProfiling(TypedDict):
    """The profiling fields that give a value, or the reason why none does."""

    gpu: int
    fields: list[int]
    reason: str | None


class Range(TypedDict):
    min: float | None
    max: float | None
    mean: float


class Figures(TypedDict):
    """`missing` has the reason for each figure that is null, or that covers only some of the GPUs."""

    energy_j: float | None
    gauges: dict[str, Range | None]
    errors: dict[str, int | None]
    throttled_percent: dict[str, float | None]
    xids: dict[str, int]
    process_count: int | None
    more_processes: bool
    health: dict[str, str] | None
    missing: dict[str, str]


class JobXid(TypedDict):
    time: float
    xid: int


class JobProcess(TypedDict):
    pid: int
    first_seen: float
    last_seen: float
    max_memory_bytes: int | None
    sm_percent: float | None
    memory_percent: float | None


class Gap(TypedDict):
    start: float
    end: float
    reason: str


class JobGpu(TypedDict):
    """`gpu` is its id now, if it has one. `processes` is null without the token."""

    gpu: int | None
    uuid: str
    figures: Figures
    first_xids: list[JobXid]
    processes: list[JobProcess] | None
    gaps: list[Gap]
    gap_s: float


class JobEntry(TypedDict):
    id: str
    group: int
    start: float
    end: float | None
    uuids: list[str]


class JobFinding(TypedDict):
    """`kind` is `stall`, `straggler`, `idle` or `fault`. `end` is null while it lasts, and `uuid` if it is no GPU's."""

    kind: str
    gpu: int | None
    uuid: str | None
    start: float
    end: float | None
    cause: str
    message: str


class Job(JobEntry):
    """`not_judged` has the reason for each kind of finding that could not be looked for."""

    duration_s: float
    summary: Figures
    gpus: list[JobGpu]
    findings: list[JobFinding]
    not_judged: dict[str, str]


class Process(Tenant):
    pid: int
    memory_bytes: int | None


class GpuProcesses(TypedDict):
    """Either a count, or the reason why there is none.

    `processes` are those that the caller may see, and null if it may see none. `allocations` are the pods and jobs that
    have the GPU and no process on it. `blind_spot` says why processes have no names.
    """

    gpu: int
    uuid: str | None
    count: int | None
    reason: str | None
    processes: list[Process] | None
    allocations: list[Tenant]
    idle: IdleGpu | None
    blind_spot: str | None


StopCause = Literal["request", "attach", "detach", "timeout", "lease", "engine"]
LeasePhase = Literal["reserved", "running", "measured", "judged"]


class Finding(TypedDict):
    """The three numbers are DCGM's."""

    kind: str
    status: Literal["warn", "fail", "not_run"]
    message: str
    action: str
    error_id: int
    error_category: int
    error_severity: int


class TestResult(TypedDict):
    test: str
    category: str
    gpu: int
    status: Literal["pending", "running", "pass", "warn", "fail", "not_run", "skip"]
    findings: list[Finding]
    figures: dict[str, float]
    info: list[str]


class TestedGpu(TypedDict):
    """`id` is the one it had then."""

    id: int
    uuid: str | None
    name: str | None
    device_id: str | None
    serial: str | None


class DiagnosticEntry(TypedDict):
    """`verdict` tells a bad GPU (faulty) from a test that could not run (unknown)."""

    id: int
    state: Literal["running", "passed", "failed", "stopped"]
    verdict: Literal["good", "faulty", "unknown"] | None
    stopped_by: StopCause | None
    reason: str | None
    tests: list[str]
    gpus: list[int]
    skipped: list[int]
    started: float
    ended: float | None
    simulated: bool


class Diagnostic(DiagnosticEntry):
    hostname: str
    engine_version: str
    driver_version: str | None
    devices: list[TestedGpu]
    notes: list[str]
    results: list[TestResult]


class DiagnosticTest(TypedDict):
    """`level` is the lowest that has it, and null if it runs by name only. The parameters have their defaults."""

    name: str
    level: int | None
    category: str
    parameters: dict[str, bool | float | str]


class Lease(TypedDict):
    id: int
    coordinator: str
    gpus: list[int]
    phase: LeasePhase
    expires: float
    settings: dict[str, bool | float | str]
    rendezvous: str | None


class Blame(TypedDict):
    gpu: int
    kind: Literal["slow_node", "faulty_node"]
    message: str


RepairState = Literal["waiting", "running", "done", "failed", "cancelled"]


class RepairIncident(TypedDict):
    """As it was when the repair met it. `remedy` is the one that the repair takes it to need."""

    id: str
    rule: str
    remedy: Literal["none", "restart_service", "reset", "reboot", "service"]
    message: str


class RepairStep(TypedDict):
    """`note` says what it waits for, or what came of it."""

    name: str
    state: RepairState
    note: str
    started: float
    ended: float | None


class Repair(TypedDict):
    """`holds_node` stays true after one that has failed or was cancelled, until the node is resumed.

    `isolated_gpus` are the bus ids of the GPUs that it keeps from new work by themselves.
    """

    id: int
    state: RepairState
    dry_run: bool
    summary: str
    reason: str
    needs_person: Literal["breaker", "limit", "operator", "level", "service"] | None
    holds_node: bool
    isolated_gpus: list[str]
    diagnostic: int | None
    started: float
    ended: float | None
    incidents: list[RepairIncident]
    steps: list[RepairStep]


UsageKey = Literal["user", "job", "container", "pod", "namespace"]


class Unmeasured(TypedDict):
    """`gpu_seconds` of a row lack the figure. `reason` is one of the causes."""

    reason: str
    gpu_seconds: float


class Usage(TypedDict):
    """`kind` is `tenant` for a name. Else it is `none`, `other`, `unknown`, `system`, `idle` or `gap`.

    `busy_seconds` and `energy_j` are null if they were never measured, and are in `missing` unless they always were.
    `prorated` says that the period cuts through a stored row, of which it has got its share by time.
    """

    key: str
    kind: str
    gpu_seconds: float
    busy_seconds: float | None
    energy_j: float | None
    missing: dict[str, Unmeasured]
    prorated: bool


class RecordedIncident(TypedDict):
    id: str
    time: float
    severity: Literal["warning", "failure"]
    message: str
    action: str


class RecordingEntry(TypedDict):
    """`time`, `incident`, `severity` and `message` are those of the first of its worst incidents."""

    id: int
    time: float
    entity: str | None
    gpu: int | None
    uuid: str | None
    serial: str | None
    pci_bus_id: str | None
    incident: str
    severity: Literal["warning", "failure"]
    message: str
    injected: bool
    incidents: list[RecordedIncident]
    start: float
    end: float
    state: Literal["recording", "complete", "interrupted"]
    error: str | None


class RecordedSample(TypedDict):
    """A gap is one sample without a value, where it begins."""

    time: float
    value: int | float | None
    reason: NotRequired[str]


class KernelLine(TypedDict):
    time: float
    line: str


class RecordedProcess(TypedDict):
    """A job or a pod that had the GPU and no process on it has no pid."""

    pid: int | None
    first_seen: float
    last_seen: float
    tenant: Tenant


class Recording(RecordingEntry):
    fields: dict[str, list[RecordedSample]]
    kernel_lines: list[KernelLine]
    processes: list[RecordedProcess]
    hidden_processes: int


class CardSlot(TypedDict):
    host: str
    pci_bus_id: str
    since: float


class CardEvent(TypedDict):
    time: float
    kind: Literal["fault", "reset", "repair", "diagnostic"]
    name: str
    message: str
    recording: int | None


class CardRecord(TypedDict):
    """`counts` has each kind of event, and each name within it. They also count what has left `history`."""

    uuid: str
    serial: str | None
    name: str | None
    first_seen: float
    slots: list[CardSlot]
    counts: dict[str, dict[str, int]]
    history: list[CardEvent]

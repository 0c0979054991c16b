"""One method for each route of the REST API."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from urllib.parse import quote

from dcgmi_py.defaults import LEASE_WAIT_S
from dcgmi_py.errors import ClientError, Refused
from dcgmi_py.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py import types

ATTACH_EXTRA_S = 120  # The engine gives a slow driver this long at most.
DETACH_EXTRA_S = 10
CONFIG_EXTRA_S = 120
MESSAGE_S = 30
DAEMONS_S = 300  # After a reset, for the daemons to start and the GPUs to join the fabric.
OPERATION_S = 120


class Client:
    """Talks to the engine at `host`, which is HOST[:PORT], https://HOST[:PORT] for TLS, or unix://PATH.

    ssh://[USER@]HOST and kubectl://NAMESPACE/POD reach the socket of another node. Under TLS, `cert_file` and
    `key_file` can stand for the token.

    Only changes and secrets need a token. Without one it is $DCGMI_TOKEN, or else a local engine's is read from
    its default state folder.
    A GPU goes by id, UUID, bus id, "index:N" or "minor:N", and a field by its id or any of its names.
    """

    def __init__(
        self,
        host: str = "localhost",
        *,
        token: str | None = None,
        ca_file: str | None = None,
        timeout_s: float = 15,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        if token is None:
            token = os.environ.get("DCGMI_TOKEN") or None
        self._http = Transport(host, token, ca_file, timeout_s, cert_file, key_file)

    def at(self, host: str, *, timeout_s: float = 15) -> Client:
        """A client of another engine, with the same credentials. It refuses to take a token there in the clear."""
        other = Client()
        other._http = self._http.at(host, timeout_s)
        return other

    def close(self) -> None:
        """End an idle ssh or kubectl now, and not when the client is dropped. A later request starts another."""
        self._http.close()

    @property
    def simulated(self) -> bool | None:
        """Whether the engine's GPUs are simulated. None until it has answered something."""
        return self._http.simulated

    def set_timeout(self, timeout_s: float) -> None:
        """How long each later request waits for a silent engine."""
        self._http.set_timeout(timeout_s)

    def node(self) -> types.Node:
        """The engine's version and host, and the node's problems."""
        return self._http.request("GET", "/v1/node")

    def driver(self) -> types.Driver:
        """Whether the driver is attached, and its version."""
        return self._http.request("GET", "/v1/driver")

    def detach_driver(self, *, wait_s: float = LEASE_WAIT_S, restore: bool = False) -> types.Driver:
        """Return once nothing of the engine holds the driver. It stays detached until `attach_driver`.

        With `restore`, each GPU gets its configuration target and its groups back when it returns.
        """
        extra_s = DETACH_EXTRA_S + self._time_for_leases(wait_s)
        return self._http.request("POST", "/v1/driver/detach", extra_s=extra_s, wait_s=wait_s, restore=restore)

    def attach_driver(self, *, wait_s: float = LEASE_WAIT_S) -> types.Driver:
        """Return once every GPU has been tried. A failure leaves a detached driver detached."""
        extra_s = ATTACH_EXTRA_S + self._time_for_leases(wait_s)
        return self._http.request("POST", "/v1/driver/attach", extra_s=extra_s, wait_s=wait_s)

    def begin_maintenance(
        self, mark: int, *, drain: bool = False, services: bool = False, wait_s: float = LEASE_WAIT_S
    ) -> types.Maintenance:
        """Return at once. Run the command when the `phase` is `ready`."""
        body = {"mark": mark, "drain": drain, "services": services, "wait_s": wait_s}
        return self._http.request("POST", "/v1/maintenances", body)

    def maintenance(self, maintenance: int) -> types.Maintenance:
        """How far a maintenance has come. This needs the token."""
        return self._http.read_secrets(f"/v1/maintenances/{_segment(maintenance)}", is_required=True)

    def release_maintenance(self, maintenance: int) -> types.Maintenance:
        """Say that the command is over, or will not run."""
        return self._http.request("POST", f"/v1/maintenances/{_segment(maintenance)}/release")

    def finish_maintenance(self, maintenance: int, exit_code: int) -> types.Maintenance:
        """With 0, a node that it has drained may return to work."""
        return self._http.request("POST", f"/v1/maintenances/{_segment(maintenance)}/finish", {"exit_code": exit_code})

    def entities(self) -> list[types.EntityEntry]:
        """All that has fields, detached or not: GPUs, MIG instances and the other kinds."""
        return self._http.request("GET", "/v1/entities")

    def expectation(self) -> types.Expectation:
        """What the node has now, in the form of the configuration file's `expect`."""
        return self._http.request("GET", "/v1/expectation")

    def gpus(self) -> list[types.Gpu]:
        """Each GPU seen since the engine's start, detached or not."""
        return self._http.request("GET", "/v1/gpus")

    def gpu(self, gpu: int | str) -> types.Gpu:
        """One GPU, with its identity and its state."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}")

    def slots(self) -> list[types.Slot]:
        """Each PCI slot that holds or held a GPU."""
        return self._http.request("GET", "/v1/slots")

    def forget_slot(self, pci_bus_id: str) -> None:
        """Acknowledge that a slot is empty on purpose."""
        self._http.request("DELETE", f"/v1/slots/{_segment(pci_bus_id)}")

    def forget_entity(self, entity: str) -> None:
        """Acknowledge that an entity is gone, or is worse than it was, on purpose."""
        self._http.request("DELETE", f"/v1/remembered/{_segment(entity)}")

    def holders(self) -> types.Holders:
        """The processes that hold the driver open, and would block a detach. Their details need the token."""
        return self._http.read_secrets("/v1/holders")

    def gpu_holders(self, gpu: int | str) -> list[types.Holder]:
        """The processes that hold one GPU open, and would block its unbind or reset."""
        return self._http.read_secrets(f"/v1/gpus/{_segment(gpu)}/holders")

    def unbind(self, gpu: int | str, *, timeout_s: float = OPERATION_S, force: bool = False) -> types.Slot:
        """Take a GPU from its driver, once its holders are gone. It waits up to `timeout_s` for them."""
        return self._operate("unbind", gpu, timeout_s, force)

    def bind(self, gpu: int | str, *, timeout_s: float = OPERATION_S, force: bool = False) -> types.Slot:
        """Give an unbound GPU back to its driver."""
        return self._operate("bind", gpu, timeout_s, force)

    def reset(
        self, gpu: int | str, *, timeout_s: float = OPERATION_S, force: bool = False, whole_node: bool = False
    ) -> types.Slot:
        """Reset a GPU, once its holders are gone. `whole_node` allows a reset that takes all GPUs with it."""
        body = {"timeout_s": timeout_s, "force": force} | ({"whole_node": True} if whole_node else {})
        extra_s = max(0, timeout_s) + DAEMONS_S
        return self._http.request("POST", f"/v1/gpus/{_segment(gpu)}/reset", body, extra_s=extra_s)

    def hand_over(
        self, gpu: int | str, *, wait_s: float = LEASE_WAIT_S, timeout_s: float = OPERATION_S, force: bool = False
    ) -> types.Slot:
        """Wait up to `wait_s` for the GPU's holders, and bind it to vfio-pci for a virtual machine."""
        return self._move("hand-over", gpu, wait_s, timeout_s, force)

    def take_back(
        self, gpu: int | str, *, wait_s: float = LEASE_WAIT_S, timeout_s: float = OPERATION_S, force: bool = False
    ) -> types.Slot:
        """Wait up to `wait_s` for the virtual machine to let go, and bind the GPU, with its settings and groups."""
        return self._move("take-back", gpu, wait_s, timeout_s, force)

    def groups(self) -> list[types.Group]:
        """All groups. Group 0 is built in, and has every GPU."""
        return self._http.request("GET", "/v1/groups")

    def group(self, group: int) -> types.Group:
        """One group, with its members."""
        return self._http.request("GET", f"/v1/groups/{_segment(group)}")

    def create_group(self, name: str, entities: Sequence[int | str] = ()) -> types.Group:
        """Make a group of GPUs or other entities. It is stored."""
        return self._http.request("POST", "/v1/groups", {"name": name, "entities": entities})

    def delete_group(self, group: int) -> None:
        """Delete a group, and its watches with it."""
        self._http.request("DELETE", f"/v1/groups/{_segment(group)}")

    def add_to_group(self, group: int, entities: Sequence[int | str]) -> types.Group:
        """Add all of these entities, or none if one is refused."""
        return self._http.request("POST", f"/v1/groups/{_segment(group)}/entities", {"entities": entities})

    def remove_from_group(self, group: int, entities: Sequence[int | str]) -> types.Group:
        """Remove all of these entities, or none if one is refused."""
        return self._http.request("DELETE", f"/v1/groups/{_segment(group)}/entities", entities=entities)

    def fields(self) -> list[types.Field]:
        """Each field that the engine knows, with its names and its unit."""
        return self._http.request("GET", "/v1/fields")

    def field(self, field: int | str) -> types.Field:
        """One field, by its id or any of its names."""
        return self._http.request("GET", f"/v1/fields/{_segment(field)}")

    def field_groups(self) -> list[types.FieldGroup]:
        """All named lists of fields."""
        return self._http.request("GET", "/v1/field-groups")

    def field_group(self, field_group: int) -> types.FieldGroup:
        """One named list of fields."""
        return self._http.request("GET", f"/v1/field-groups/{_segment(field_group)}")

    def create_field_group(self, name: str, fields: Sequence[int | str]) -> types.FieldGroup:
        """Name a list of fields, for watches and streams. It is stored."""
        return self._http.request("POST", "/v1/field-groups", {"name": name, "fields": fields})

    def delete_field_group(self, field_group: int) -> None:
        """Delete a named list of fields."""
        self._http.request("DELETE", f"/v1/field-groups/{_segment(field_group)}")

    def watches(self) -> list[types.Watch]:
        """All watches, each with its fields, its interval and how long it keeps samples."""
        return self._http.request("GET", "/v1/watches")

    def watch(self, watch: int) -> types.Watch:
        """One watch, by the id that `create_watch` gave."""
        return self._http.request("GET", f"/v1/watches/{_segment(watch)}")

    def create_watch(
        self,
        group: int,
        fields: Sequence[int | str] | None = None,
        *,
        field_group: int | None = None,
        interval_s: float,
        max_age_s: float,
    ) -> types.Watch:
        """Sample `fields`, or those of a field group, and keep their history until the watch is deleted."""
        what = {"group": group, "fields": fields, "field_group": field_group}
        return self._http.request("POST", "/v1/watches", what | {"interval_s": interval_s, "max_age_s": max_age_s})

    def delete_watch(self, watch: int) -> None:
        """End a watch, and drop the history that only it kept."""
        self._http.request("DELETE", f"/v1/watches/{_segment(watch)}")

    def samples(self, gpu: int | str, field: int | str, *, since: float | None = None) -> list[types.Sample]:
        """The cached samples, oldest first. `since` is in Unix seconds."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/fields/{_segment(field)}/samples", since=since)

    def entity_samples(self, entity: str, field: int | str, *, since: float | None = None) -> list[types.Sample]:
        """As `samples`, for an entity of any kind."""
        path = f"/v1/entities/{_segment(entity)}/fields/{_segment(field)}/samples"
        return self._http.request("GET", path, since=since)

    def stream_samples(
        self,
        fields: Sequence[int | str] | None = None,
        *,
        field_group: int | None = None,
        group: int | None = None,
        entities: Sequence[int | str] | None = None,
        interval_s: float = 1,
    ) -> Generator[types.Round]:
        """Sample all GPUs, a group or `entities` until the generator is closed. This needs no token."""
        if entities is not None and not entities:  # A query cannot tell an empty list from none.
            raise Refused(422, "invalid", "entities is empty: leave it out to sample all GPUs")
        return self._http.stream(
            "/v1/samples/stream",
            fields=fields,
            field_group=field_group,
            group=group,
            entities=entities,
            interval_s=interval_s,
        )

    def events(self, *, since: int = 0) -> list[types.Event]:
        """The journal after the event whose `seq` is `since`. An XID's process is named only with the token."""
        return self._http.read_pages("/v1/events", since=since)

    def stream_events(self, *, since: int | None = None) -> Generator[types.Event]:
        """Events as they happen: from now on, or after `since`. It raises `Unreachable` when its connection ends."""
        return self._http.stream("/v1/events/stream", has_secrets=True, since=since)

    def follow_events(
        self,
        *,
        since: int | None = None,
        wait_s: float | None = None,
        on_break: Callable[[ClientError], object] | None = None,
    ) -> Generator[types.Event]:
        """As `stream_events`, but it resumes by itself, also after a restart, with no event lost or repeated.

        Where events are gone from the journal, it yields one of the kind `journal_gap` or `journal_lost`.
        The engine must answer this call. After that it is waited for without end, or for `wait_s` at each break.
        `on_break` is given the error, once for each break.
        """
        from dcgmi_py.journal import Follower

        return Follower(self._http, since).events(wait_s, on_break)

    def instances(self) -> list[types.Instance]:
        """The MIG instances: each GPU instance, followed by its compute instances."""
        return self._http.request("GET", "/v1/instances")

    def readings(self, gpu: int | str, fields: Sequence[int | str] | None = None) -> types.Row:
        """Read these fields now, or all of them."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/readings", fields=fields)

    def entity_readings(self, entity: str, fields: Sequence[int | str] | None = None) -> types.Row:
        """The latest values of these fields on an entity of any kind, or of all that it has."""
        return self._http.request("GET", f"/v1/entities/{_segment(entity)}/readings", fields=fields)

    def injections(self) -> list[types.Injection]:
        """The injected values that have not expired."""
        return self._http.request("GET", "/v1/injections")

    def inject(
        self, gpu: int | str, field: int | str, value: types.Value, *, duration_s: float = 60
    ) -> types.Injection:
        """For drills: have this value stand in for the real one, marked as injected, until it expires."""
        path = f"/v1/gpus/{_segment(gpu)}/fields/{_segment(field)}/injection"
        return self._http.request("PUT", path, {"value": value, "duration_s": duration_s})

    def remove_injections(self) -> None:
        """End all drills: the real values count again."""
        self._http.request("DELETE", "/v1/injections")

    # Health.

    def health_watch(self, group: int = 0) -> types.HealthWatch:
        """Which systems are watched on a group, and how often."""
        return self._http.request("GET", f"/v1/groups/{_segment(group)}/health/watch")

    def set_health_watch(self, group: int, systems: Sequence[str], *, interval_s: float = 5) -> types.HealthWatch:
        """`systems` may be ["all"]. None at all ends the watch."""
        body = {"systems": systems, "interval_s": interval_s}
        return self._http.request("PUT", f"/v1/groups/{_segment(group)}/health", body)

    def health(self, group: int = 0) -> types.Health:
        """The verdict on a group, with its incidents."""
        return self._http.read_names(f"/v1/groups/{_segment(group)}/health")

    def node_health(self) -> types.Health:
        """The verdict on the node and all its entities, with the incidents."""
        return self._http.read_names("/v1/health")

    def incidents(self) -> list[types.Incident]:
        """The open incidents, acknowledged or not."""
        return self._http.read_names("/v1/incidents")

    def acknowledge(self, incident: str, note: str = "") -> types.Incident:
        """Say that an incident is known, so that it no longer counts in the verdict. `incident` is its id."""
        return self._http.request("POST", f"/v1/incidents/{_segment(incident)}/acknowledgement", {"note": note})

    # Policies.

    def policy(self, group: int = 0) -> types.Policy:
        """A group's policy. Its actions' URLs are null without the token."""
        return self._http.read_secrets(f"/v1/groups/{_segment(group)}/policy")

    def set_policy(
        self,
        group: int,
        conditions: types.Conditions,
        actions: Sequence[types.Action] = (),
        *,
        clear_after_s: float = 5,
    ) -> types.Policy:
        """Replace a group's policy, and return once it is armed."""
        body = {"conditions": conditions, "actions": actions, "clear_after_s": clear_after_s}
        return self._http.request("PUT", f"/v1/groups/{_segment(group)}/policy", body, extra_s=MESSAGE_S)

    def delete_policy(self, group: int) -> None:
        """Remove a group's policy, which ends its open violations."""
        self._http.request("DELETE", f"/v1/groups/{_segment(group)}/policy")

    def send_test_messages(self, group: int = 0) -> list[types.Delivery]:
        """Try each notify action of a group's policy once, and return what became of each, in their order."""
        return self._http.request("POST", f"/v1/groups/{_segment(group)}/policy/test-messages", extra_s=MESSAGE_S)

    # Configuration.

    def config(self, gpu: int | str) -> types.Config:
        """A GPU's settings as they are, and as they are meant to be."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/config")

    def config_targets(self) -> list[types.ConfigTarget]:
        """The settings that each GPU is meant to have."""
        return self._http.request("GET", "/v1/config-targets")

    def group_config(self, group: int = 0) -> list[types.Config]:
        """As `config`, for each GPU of a group."""
        return self._http.request("GET", f"/v1/groups/{_segment(group)}/config")

    def set_config(self, group: int, settings: types.Settings) -> list[types.Config]:
        """Make the settings on every GPU of the group, or on none."""
        return self._http.request("PUT", f"/v1/groups/{_segment(group)}/config", settings, extra_s=CONFIG_EXTRA_S)

    def enforce_config(self, group: int) -> list[types.Config]:
        """Make the targets again on each GPU of a group."""
        return self._http.request("POST", f"/v1/groups/{_segment(group)}/config/enforcement", extra_s=CONFIG_EXTRA_S)

    def forget_config(self, group: int) -> None:
        """Forget the targets, and leave the GPUs as they are."""
        self._http.request("DELETE", f"/v1/groups/{_segment(group)}/config")

    # Topology and profiling.

    def topology(self, gpu: int | str) -> types.Topology:
        """The CPUs and network adapters near a GPU, and its paths to the other GPUs."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/topology")

    def group_topology(self, group: int = 0) -> types.GroupTopology:
        """The CPUs near a group's GPUs, and the worst path between them."""
        return self._http.request("GET", f"/v1/groups/{_segment(group)}/topology")

    def nvlinks(self, gpu: int | str) -> types.NvLinks:
        """The state of each NVLink of a GPU."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/nvlinks")

    def nvlink_counts(self) -> list[types.NvLinkCount]:
        """How many NVLinks are up on each attached GPU."""
        return self._http.request("GET", "/v1/nvlinks")

    def select(self, count: int, *, by: str = "topology", group: int = 0) -> types.Selection:
        """Choose healthy GPUs by "topology" or by "load". Nothing is reserved."""
        return self._http.request("POST", "/v1/selections", {"count": count, "by": by, "group": group})

    def selection(self, count: int | None = None, **selectors: object) -> types.Selection:
        """As `select`, with no need of the token. It also takes `entities`, `capability` and `reserved`."""
        return self._http.request("GET", "/v1/selections", None, 0, count=count, **selectors)

    def reserve(self, count: int | None = None, **request: object) -> types.Reservation:
        """Choose GPUs and reserve them in one step, for `hold_s` or for a `process`. With `wait_s` it may be queued.

        It takes the selectors of `selection`, and `shared`. `dcgmi_py.reservations.this_process` gives a `process`.
        """
        return self._http.change_as_user("POST", "/v1/reservations", {"count": count, **request})

    def reservations(self) -> list[types.Reservation]:
        """Those that are held and those that wait, in the order of their arrival."""
        return self._http.read_secrets("/v1/reservations")

    def reservation(self, reservation: int) -> types.Reservation:
        """One that is held or waits. One that has ended is refused as unknown."""
        return self._http.request("GET", f"/v1/reservations/{_segment(reservation)}")

    def end_reservation(self, reservation: int) -> None:
        """Free its GPUs or its place in the queue. No process is signalled."""
        self._http.change_as_user("DELETE", f"/v1/reservations/{_segment(reservation)}")

    def profiling(self) -> types.Profiling:
        """Whether the sampling of profiling counters is paused."""
        return self._http.request("GET", "/v1/profiling")

    def gpu_profiling(self, gpu: int | str) -> types.GpuProfiling:
        """The profiling fields that a GPU has."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/profiling")

    def pause_profiling(self) -> types.Profiling:
        """Return once the GPUs' counters are free for a profiler."""
        return self._http.request("POST", "/v1/profiling/pause", extra_s=DETACH_EXTRA_S)

    def resume_profiling(self) -> types.Profiling:
        """Sample the profiling counters again, after `pause_profiling`."""
        return self._http.request("POST", "/v1/profiling/resume")

    # Statistics.

    def usage(
        self, by: types.UsageKey = "user", *, since: float | None = None, until: float | None = None
    ) -> list[types.Usage]:
        """Time held, time busy and energy between two Unix times. Names that you may not see are summed as one."""
        return self._http.read_secrets("/v1/usage", by=by, since=since, until=until)

    def recordings(self) -> list[types.RecordingEntry]:
        """The flight recorder's recordings, oldest first."""
        return self._http.request("GET", "/v1/recordings")

    def recording(self, recording: int) -> types.Recording:
        """The fields, the kernel's lines and the processes in the minutes around an incident."""
        return self._http.read_secrets(f"/v1/recordings/{recording}")

    def cards(self) -> list[types.CardRecord]:
        """The lifetime record of each card that the node has had."""
        return self._http.request("GET", "/v1/cards")

    def card(self, card: int | str) -> types.CardRecord:
        """One card's lifetime record, by its UUID, its serial or its GPU's id."""
        return self._http.request("GET", f"/v1/cards/{_segment(card)}")

    def jobs(self) -> list[types.JobEntry]:
        """The jobs that are being recorded, and those whose records are kept."""
        return self._http.request("GET", "/v1/jobs")

    def job(self, job: str) -> types.Job:
        """Its processes are null without the token."""
        return self._http.read_secrets(f"/v1/jobs/{_segment(job)}")

    def start_job(
        self, job: str, group: int = 0, *, gpus: Sequence[int | str] | None = None, user: int | None = None
    ) -> types.JobEntry:
        """`gpus` can stand for a group. With `user`, a uid, only that user and admins can read the report."""
        body = {"id": job, "group": group, "gpus": gpus, "user": user}
        return self._http.request("POST", "/v1/jobs", {key: value for key, value in body.items() if value is not None})

    def stop_job(self, job: str) -> types.JobEntry:
        """End a job's recording. `job` then gives its final report."""
        return self._http.request("POST", f"/v1/jobs/{_segment(job)}/stop")

    def delete_job(self, job: str) -> None:
        """Delete a job's record."""
        self._http.request("DELETE", f"/v1/jobs/{_segment(job)}")

    def delete_jobs(self) -> None:
        """Delete the records of all jobs."""
        self._http.request("DELETE", "/v1/jobs")

    def watch_processes(self, group: int = 0, *, interval_s: float = 1) -> None:
        """Record each process on a group's GPUs, for `process`."""
        self._http.request("PUT", f"/v1/groups/{_segment(group)}/process-watch", {"interval_s": interval_s})

    def unwatch_processes(self, group: int = 0) -> None:
        """End what `watch_processes` began."""
        self._http.request("DELETE", f"/v1/groups/{_segment(group)}/process-watch")

    def processes(self) -> list[types.GpuProcesses]:
        """What is on each attached GPU now. Without the token, only the counts."""
        return self._http.read_secrets("/v1/processes")

    def process(self, pid: int) -> types.Job:
        """The report on a process that ran while `watch_processes` was on. This needs the token."""
        return self._http.read_secrets(f"/v1/processes/{_segment(pid)}", is_required=True)

    # Repairs.

    def repairs(self) -> list[types.Repair]:
        """Oldest first. The work that one waits for is named only with the token."""
        return self._http.read_secrets("/v1/repairs")

    def repair(self, repair: int) -> types.Repair:
        """One repair, with its incidents, its steps and what it waits for."""
        return self._http.read_secrets(f"/v1/repairs/{_segment(repair)}")

    def approve_repair(self, repair: int) -> types.Repair:
        """Returns the repair that goes on, which is a new one if this one had ended."""
        return self._http.request("POST", f"/v1/repairs/{_segment(repair)}/approve")

    def cancel_repair(self, repair: int, *, resume: bool = False) -> types.Repair:
        """The node stays out, unless `resume` is given."""
        path = f"/v1/repairs/{_segment(repair)}/cancel"
        return self._http.request("POST", path, {"resume": resume}, extra_s=DETACH_EXTRA_S)

    # Diagnostics, and the leases by which a multi-node one reserves each node.

    def diagnostic_tests(self) -> list[types.DiagnosticTest]:
        """The tests that a diagnostic can run, with their levels and parameters."""
        return self._http.request("GET", "/v1/diagnostic-tests")

    def diagnostics(self) -> list[types.DiagnosticEntry]:
        """The running diagnostics, and those whose reports are kept."""
        return self._http.request("GET", "/v1/diagnostics")

    def diagnostic(self, diagnostic: int) -> types.Diagnostic:
        """A diagnostic's state, and its results so far."""
        return self._http.request("GET", f"/v1/diagnostics/{_segment(diagnostic)}")

    def start_diagnostic(self, level: int | None = None, **options: object) -> types.Diagnostic:
        """Return at once. The options are the other keys of the route's body, such as `tests` and `entities`."""
        return self._http.request("POST", "/v1/diagnostics", {"level": level, **options})

    def stop_diagnostic(self, diagnostic: int, reason: str | None = None) -> types.Diagnostic:
        """Return once its workers are gone."""
        body = {"reason": reason} if reason else {}
        return self._http.request("POST", f"/v1/diagnostics/{_segment(diagnostic)}/stop", body)

    def leases(self) -> list[types.Lease]:
        """The leases by which multi-node diagnostics hold this node."""
        return self._http.request("GET", "/v1/leases")

    def take_lease(self, coordinator: str, **options: object) -> types.Lease:
        """Reserve this node for a multi-node diagnostic. The options are the other keys of the route's body."""
        return self._http.request("POST", "/v1/leases", {"coordinator": coordinator, **options})

    def renew_lease(self, lease: int) -> types.Lease:
        """Keep a lease from expiring."""
        return self._http.request("POST", f"/v1/leases/{_segment(lease)}/renew")

    def start_lease(self, lease: int, node: int, gpus_per_node: Sequence[int], rendezvous: str | None) -> types.Lease:
        """Start this node's workers. `node` is its place in `gpus_per_node`."""
        body = {"node": node, "gpus_per_node": gpus_per_node, "rendezvous": rendezvous}
        return self._http.request("POST", f"/v1/leases/{_segment(lease)}/start", body)

    def finish_lease(self, lease: int, blames: Sequence[types.Blame] = ()) -> types.Diagnostic:
        """Give the node back, and return its report. `blames` are the coordinator's findings against it."""
        return self._http.request("POST", f"/v1/leases/{_segment(lease)}/finish", {"blames": blames})

    def _move(self, verb: str, gpu: int | str, wait_s: float, timeout_s: float, force: bool) -> types.Slot:
        body = {"wait_s": wait_s, "timeout_s": timeout_s, "force": force}
        extra_s = max(0, wait_s) + 2 * max(0, timeout_s) + DAEMONS_S  # Undoing it may take as long as the move.
        return self._http.request("POST", f"/v1/gpus/{_segment(gpu)}/{verb}", body, extra_s=extra_s)

    def _operate(self, verb: str, gpu: int | str, timeout_s: float, force: bool) -> types.Slot:
        body = {"timeout_s": timeout_s, "force": force}
        return self._http.request("POST", f"/v1/gpus/{_segment(gpu)}/{verb}", body, extra_s=max(0, timeout_s))

    def _time_for_leases(self, wait_s: float) -> float:
        """How much longer the answer may take. With no lease to wait for, a silent engine times out as usual."""
        self._http.require_token_if_remote()  # Fail before any request is made.
        return wait_s if wait_s > 0 and self.leases() else 0


def _segment(name: int | str) -> str:
    if name == "":
        raise Refused(422, "invalid", "an id or a name is empty")
    return quote(str(name), safe="", errors="replace")

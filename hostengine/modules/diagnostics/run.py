"""One diagnostic: its tests in order, each on all of its GPUs, and the report that grows meanwhile."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from dcgmi_py import types
from hostengine.core import occupancy
from hostengine.core.entity import State
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.messages import HEARTBEAT_S
from hostengine.core.plan import LiveWatch
from hostengine.core.records import LINKS, Layout
from hostengine.core.supervisor import KILL_S
from hostengine.modules.diagnostics import load_monitor, software
from hostengine.modules.diagnostics.context import RunContext
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.diagnostics.load_monitor import LoadMonitor
from hostengine.modules.diagnostics.parameters import SettingsOfTest
from hostengine.modules.diagnostics.plan import Plan, deadline_s
from hostengine.modules.diagnostics.report import Report
from hostengine.modules.diagnostics.siblings import Sibling, find_lag
from hostengine.modules.diagnostics.workers import Message, Worker
from hostengine.worker import Test
from hostengine.worker.catalogue import Team

SAMPLE_S = HEARTBEAT_S  # The monitor is given no more samples than that.
XID_LAG_S = 0.3  # An XID that ended a test is in the kernel log by then.


class Run:
    def __init__(self, context: RunContext, plan: Plan, gpus: Sequence[Gpu], report: Report, is_of_node: bool) -> None:
        self._is_of_node = is_of_node  # No GPUs were named, so the node's problems count too.
        self.plan = plan
        self.gpus = gpus
        self.report = report
        self.stopped: asyncio.Future[tuple[types.StopCause, str]] = asyncio.get_running_loop().create_future()
        self.monitors: dict[Gpu, LoadMonitor] = {}  # Of the loads that run now.
        self.workers: dict[Gpu, Worker] = {}  # The latest of each.
        # All GPUs' links show whether this model is on NVSwitches, where every link should be up.
        links = LiveWatch((LINKS.id,), 10)
        others = context.examiner.watch_others(None if is_of_node else [gpu.entity for gpu in gpus])
        self._read_first = (links, others)
        self.watches = [links, others]
        if plan.has_load:
            self.watches += [LiveWatch(load_monitor.SAMPLED, SAMPLE_S, entities=tuple(gpu.entity for gpu in gpus))]
        self._context = context
        self._engine = context.engine
        self._node = context.engine.node
        self._has_nvlink_to_peers: dict[Gpu, bool] = {}

    def stop(self, cause: types.StopCause, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result((cause, reason))
        for worker in self.workers.values():
            worker.kill()

    def evaluate(self, now: float) -> None:
        if self.stopped.done():  # Its GPUs may have left.
            return
        for gpu, monitor in self.monitors.items():
            monitor.note({field: self._node.latest(gpu.entity, field, now) for field in load_monitor.SAMPLED}, now)
            is_faulty = self.plan.request.fail_early and self.report.would_fail(gpu, monitor.findings())
            if (is_faulty or gpu.state is not State.OK) and gpu in self.workers:
                self.workers[gpu].kill()

    async def perform(self) -> None:
        for watch in self._read_first:
            await self._engine.first_reading(watch)
        for test in self.plan.tests:
            gpus = [gpu for gpu in self.gpus if self._is_due(test, gpu)]
            if test.is_alone:
                for gpu in gpus:
                    peers = [peer for peer in gpus if peer is not gpu and self._is_usable(peer)]
                    await self._run_test(test, gpu, peers)
            else:
                async with asyncio.TaskGroup() as tasks:
                    for gpu in gpus:
                        tasks.create_task(self._run_test(test, gpu, peers=[]))
            if test.load:
                self._compare_siblings(test, gpus)
            self._context.ended_tests.append(self.report.ending(test))

    async def _run_test(self, test: Test, gpu: Gpu, peers: Sequence[Gpu]) -> None:
        if test.load:
            await self.load(test, gpu, peers)
        else:
            await self._examine(test, gpu)

    async def load(
        self,
        test: Test,
        gpu: Gpu,
        peers: Sequence[Gpu],
        team: Team | None = None,
        announce: Callable[[str], None] | None = None,
    ) -> None:
        result = self.report.begin(test, gpu)
        settings = self._settings(test, gpu)
        before = await self._context.read(gpu, load_monitor.FIELDS)
        monitor = LoadMonitor(before, settings, self.plan.request.ignored_clock_events, time.monotonic())
        if self.stopped.done():
            return
        buses = {other.binding.bus_id for other in self.gpus}
        self._has_nvlink_to_peers[gpu] = any(link.is_switched or link.remote in buses for link in monitor.links_up)
        obstacle = _unresponsive(gpu) or monitor.obstacle()
        if obstacle:
            self.report.end(result, [obstacle])
            return
        order: Message = {
            "test": test.name,
            "uuid": gpu.uuid,
            "bus_id": gpu.binding.bus_id,
            "settings": settings,
            "peers": [peer.uuid for peer in peers],
            "team": team,
            "cpus": monitor.cpus,
        }
        worker = Worker([gpu, *peers], order, partial(self._on_message, result, peers, announce))
        await self._run_monitored(worker, monitor, result, deadline_s(settings), is_in_team=bool(team))

    def _on_message(
        self, result: types.TestResult, peers: Sequence[Gpu], announce: Callable[[str], None] | None, message: Message
    ) -> None:
        if "figure" in message:
            result["figures"][message["figure"]] = message["value"]
        elif "finding" in message:
            text = message["message"]
            if "peer" in message:  # The worker knows its peers only by their place, from 1 on.
                peer = peers[message["peer"] - 1]
                text = text.replace("{peer}", f"GPU {peer.id}")
            self.report.add(result, [finding(message["finding"], text)])
        elif "info" in message:
            result["info"].append(message["info"])
        elif "rendezvous" in message and announce:
            announce(message["rendezvous"])

    async def _run_monitored(
        self, worker: Worker, monitor: LoadMonitor, result: types.TestResult, seconds: float, is_in_team: bool
    ) -> None:
        """Runs the worker, and ends the result with its findings and those of the monitor."""
        gpu = worker.gpus[0]
        self.workers[gpu] = worker
        self.monitors[gpu] = monitor
        try:
            ending = await self._context.pool.run(worker, seconds, is_in_team)
            await asyncio.sleep(XID_LAG_S)
            await self._engine.until(lambda: not self._node.xids.waiting, KILL_S)
            after = await self._context.read(gpu, load_monitor.SAMPLED)
            monitor.note(after, time.monotonic())
        finally:
            del self.monitors[gpu]
            worker.kill()
            result["figures"] |= monitor.figures
            self.report.add(result, monitor.findings())  # They hold, also if the run is stopped.
        is_explained = any(found["status"] != "warn" for found in result["findings"])
        if worker.is_killed and not ending and not worker.is_done and not is_explained:
            ending = finding("worker", "the GPU stopped answering for a moment, so its test was ended")
        ending = _unresponsive(gpu) or ending
        if ending:
            self.report.end(result, [ending])
        elif worker.is_whole:
            self.report.add_gaps(result, monitor.needed_values(after))
            self.report.end(result, monitor.shortfalls())
        else:
            self.report.end(result, ())

    async def _examine(self, test: Test, gpu: Gpu) -> None:
        result = self.report.begin(test, gpu)
        settings = self._settings(test, gpu)
        context = self._context
        values = await context.read(gpu, software.fields_for(context.examiner))
        if unresponsive := _unresponsive(gpu):
            self.report.end(result, [unresponsive])
            return
        examination = context.examiner.examine(gpu.entity, values, time.monotonic())
        found, needed = software.check_gpu(examination, gpu, values, settings)
        found += software.check_node(examination, self._node.host, self._is_of_node)
        if unclaimed_mib := occupancy.unclaimed_mib(values):
            if blind_spot := await context.blind_spot():
                result["info"].append(f"{unclaimed_mib:.0f} MiB are in use, maybe by an unseen process: {blind_spot}")
            else:
                found.append(finding("leaked_memory", f"{unclaimed_mib:.0f} MiB of memory are in use with no process"))
        if not settings["skip_device_test"]:
            minor = gpu.identity.minor if gpu.identity else None
            found += await asyncio.to_thread(software.check_device_files, context.host_root, minor)
        absent = sum(value is Missing.NOT_SUPPORTED for value in values.values())
        result["info"].append(f"this model has {len(values) - absent} of the {len(values)} values that are checked")
        self.report.add(result, found)
        self.report.add_gaps(result, needed)
        self._examine_others(result, gpu)
        self.report.end(result, ())

    def _examine_others(self, result: types.TestResult, gpu: Gpu) -> None:
        """DCGM's report has a result for each GPU and no other, so the rest of the node counts in each of them."""
        needing = None if self._is_of_node else [gpu.entity]
        for entity, examination in self._context.examiner.examine_others(needing, time.monotonic()).items():
            self.report.add(result, software.findings_of(examination))
            self.report.add_gaps(result, examination.gaps, entity)

    def _is_due(self, test: Test, gpu: Gpu) -> bool:
        """If not, the report is told why."""
        if not self._settings(test, gpu).get("is_allowed", True):
            self.report.leave_out(test, gpu, "not_run" if self.plan.is_by_name else "skip", "is_allowed is false")
        elif gpu in self.workers and not self.workers[gpu].exited.is_set():
            self.report.leave_out(test, gpu, "not_run", "an earlier test's worker is still on this GPU")
        elif self.report.has_found(gpu, ("hang", "sick")) or (
            self.plan.request.fail_early and not self._is_usable(gpu)
        ):
            self.report.leave_out(test, gpu, "not_run", "an earlier test found this GPU faulty")
        else:
            return True
        return False

    def _is_usable(self, gpu: Gpu) -> bool:
        has_mig = self._node.instances.layouts.get(gpu, Layout()).capacity
        return not has_mig and gpu.state is State.OK and not self.report.has_failed(gpu)

    def _compare_siblings(self, test: Test, gpus: Sequence[Gpu]) -> None:
        results = {gpu: self.report.result(test, gpu) for gpu in gpus}
        siblings = {
            gpu: Sibling(gpu.identity and gpu.identity.name, self._has_nvlink_to_peers.get(gpu), result["figures"])
            for gpu, result in results.items()
        }
        for gpu, own in siblings.items():
            others = [sibling for other, sibling in siblings.items() if other is not gpu]
            self.report.end(results[gpu], find_lag(own, others, self._settings(test, gpu)))

    def _settings(self, test: Test, gpu: Gpu) -> SettingsOfTest:
        return self.plan.settings(test, self.report.models[gpu])


def _unresponsive(gpu: Gpu) -> types.Finding | None:
    if gpu.state in (State.LOST, State.HUNG):
        return finding("sick", f"the GPU is {gpu.state}: {gpu.reason}")
    return None

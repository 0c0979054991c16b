"""The prolog, the epilog and the health check."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

from dcgmi_py import Client, ClientError, Refused, Unreachable
from dcgmi_py.job_report import print_report
from dcgmi_py.slurm import drains, files, programs
from dcgmi_py.slurm.settings import Settings
from dcgmi_py.slurm.verdict import Verdict, on_job, on_node

REVOKE_S = 1  # For a requeue to reach slurmd, which would otherwise start the job as soon as the prolog ends.
UNTESTED = "the node has yet to pass its test after a repair's reboot"


class Hooks:
    def __init__(self, client: Client, settings: Settings, job: str | None = None, uid: int | None = None) -> None:
        self._client = client
        self._settings = settings
        self._job = job or ""
        self._uid = uid

    def prolog(self) -> bool:
        """Returns whether Slurm may go on. If not, it drains the node unless that is done already."""
        verdict = on_job(self._client, self._settings)
        self._drop_stale_records(verdict)
        objection = verdict.objection(self._settings.is_strict)
        if verdict.awaits_test:  # Slurm can lose the drain in a slow boot.
            self._log(f"is refused: {UNTESTED}")
            self._drain(UNTESTED, verdict, obeys_breaker=False)
            self._requeue()
            return False
        if objection is None:
            if verdict.unchecked:
                self._log(f"starts with no check of health: {verdict.unchecked}")
        elif self._drain(objection, verdict):
            self._log(f"is refused: {objection}")
            self._requeue()
            return False
        elif verdict.has_failed_gpu and self._requeue():
            self._log(f"is requeued: {objection}")
            time.sleep(REVOKE_S)
            return True
        else:
            self._log(f"starts all the same, as the breaker is open: {objection}")
        self._start_record(verdict)
        return True

    def epilog(self) -> None:
        try:
            if os.environ.get("SLURM_JOB_GPUS"):
                self._end_record()
        except Unreachable as error:
            verdict = Verdict.without_engine(error)  # Asking again would double the wait.
            self._log(f"has no report: {verdict.unchecked}")
        else:
            verdict = on_node(self._client, self._settings)
        finally:  # Only now, or another hook would take the record for a stale one.
            with self._logging("its labels stay"):
                files.remove_label(self._settings.job_files, self._job)
        self._drain_if_sick(verdict)
        self._drop_stale_records(verdict)

    def check(self) -> bool:
        """Returns whether the node is known to have no failure."""
        verdict = on_node(self._client, self._settings)
        self._drain_if_sick(verdict)
        self._drop_stale_records(verdict)
        if verdict.failures or verdict.unchecked:
            return False
        if not verdict.is_held:
            with self._logging("cannot see whether to resume the node"):
                if drains.resume(self._settings):
                    self._log("the node is resumed: it has no failure")
        return True

    def _drain_if_sick(self, verdict: Verdict) -> None:
        objection = verdict.objection(self._settings.is_strict)
        if objection is None:
            if verdict.unchecked:
                self._log(f"the node's health is unknown: {verdict.unchecked}")
        elif verdict.is_under_repair:
            self._log(f"the node is left to the engine's repair: {objection}")
        else:
            self._log(f"the node is not fit for jobs: {objection}")
            self._drain(objection, verdict)

    def _drain(self, objection: str, verdict: Verdict, obeys_breaker: bool = True) -> bool:
        """Returns False if the breaker keeps the node in service."""
        with self._logging("cannot drain the node"):
            if not drains.drain(self._settings, objection, verdict.waits_for_breaker, obeys_breaker):
                self._log("the breaker is open, so the node is not drained")
                return False
        return True

    def _requeue(self) -> bool:
        """After a failed prolog Slurm requeues the job and holds it, but it leaves one that is pending alone."""
        with self._logging("cannot be requeued"):
            programs.run("scontrol", "requeue", os.environ.get("SLURM_HET_JOB_ID") or self._name_of_task())
            return True
        return False

    def _name_of_task(self) -> str:
        """One task of an array has the array's own id, and under that id all the tasks would be requeued."""
        listing = programs.run("squeue", "--noheader", "--states=all", f"--jobs={self._job}", "--format=%A %i")
        for line in listing.stdout.splitlines():
            job, _, name = line.partition(" ")
            if job == self._job:
                return name
        raise programs.SlurmError("squeue does not list it")

    def _start_record(self, verdict: Verdict) -> None:
        if not os.environ.get("SLURM_JOB_GPUS"):
            return
        if not verdict.gpus or not verdict.engine_answers:
            self._log(f"is not recorded: {verdict.why_no_gpus}")
            return
        uuids = [gpu["uuid"] for gpu in verdict.gpus if gpu["uuid"]]
        with self._logging("is not recorded"):
            with suppress(Refused):
                self._client.delete_job(self._job)  # A job that is requeued comes back under its id.
            self._client.start_job(self._job, gpus=uuids, user=self._uid)
        with self._logging("has no labels"):
            files.add_label(self._settings.job_files, self._job, uuids)
            files.note_record(self._settings.reports, self._settings.node, self._job)

    def _drop_stale_records(self, verdict: Verdict) -> None:
        """Of jobs that ended while the engine or the node was down. They have run on into other users' jobs."""
        if not verdict.engine_answers:
            return
        settings = self._settings
        with self._logging("cannot look for the records of ended jobs"):
            ended = files.noted_records(settings.reports, settings.node) - files.labelled_jobs(settings.job_files)
            running = {job["id"] for job in self._client.jobs() if job["end"] is None} if ended else set()
            for job in ended:
                if job in running:
                    with suppress(Refused):  # Another hook has been quicker.
                        self._client.delete_job(job)
                    self._log(f"the record of job {job} is removed, as the engine was not told of its end")
                files.forget_record(settings.reports, settings.node, job)

    def _end_record(self) -> None:
        try:
            self._client.stop_job(self._job)
            job = self._client.job(self._job)
        except Refused as refusal:
            why = "the prolog did not record it, or never ran here for lack of PrologFlags=Alloc"
            self._log(f"has no report: {why if refusal.code == 'unknown_job' else refusal}")
            return
        with redirect_stdout(io.StringIO()) as text:
            print(f"Successfully retrieved statistics for job: {self._job}.")
            print_report(job, is_per_gpu=True)
        with self._logging("its user gets no report"):
            files.write_report(self._settings.reports, self._job, text.getvalue(), self._uid)

    @contextmanager
    def _logging(self, consequence: str) -> Iterator[None]:
        """Trouble with one step costs only that step."""
        try:
            yield
        except (ClientError, OSError, programs.SlurmError) as error:
            self._log(f"{consequence}: {error}")

    def _log(self, text: str) -> None:
        """slurmd logs the output of a hook only if that has failed."""
        line = f"job {self._job}: {text}" if self._job else text
        print(line, file=sys.stderr)
        try:
            files.append(self._settings.log, f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {line}\n")
        except OSError as error:
            print(f"cannot write to {self._settings.log}: {error.strerror}", file=sys.stderr)

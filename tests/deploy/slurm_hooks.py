"""The shipped Slurm hooks, installed for one simulated engine."""

import shlex

from dcgmi_py.locations import default_socket
from tests.harness import PROJECT, command

NAMES = ("prolog", "epilog", "healthcheck")


class InstalledHooks:
    """Copies that differ only in where their settings are."""

    def __init__(self, folder, engine):
        self.folder = folder
        self.reports = folder / "reports"
        self.job_files = folder / "jobs"
        self._settings = folder / "hostengine-slurm"
        self._log = folder / "hooks.log"
        self._log.touch()
        for name in NAMES:
            text = (PROJECT / "deploy/slurm" / name).read_text()
            (folder / name).write_text(text.replace("/etc/default/hostengine-slurm", str(self._settings)))
            (folder / name).chmod(0o755)
        socket = default_socket(str(engine.state_dir))
        self.set(DCGMI=command("dcgmi_py"), ENGINE=f"unix://{socket}")
        self.set(JOB_FILES=self.job_files, REPORTS=self.reports, LOG=self._log)

    def set(self, **settings):
        with self._settings.open("a") as file:
            file.writelines(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())

    @property
    def log(self):
        return self._log.read_text()

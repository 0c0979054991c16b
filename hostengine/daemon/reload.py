"""Applies the configuration file: at the start, and again at each SIGHUP."""

import asyncio
import logging
import re
from functools import partial

from hostengine.core.errors import Refusal
from hostengine.core.notices import Notice
from hostengine.core.site import ConfigStatus
from hostengine.daemon.logs import set_debug
from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.options import BadOptions, Options
from hostengine.options.file_flags import changed_keys
from hostengine.services.declarations import redeclare, with_declarations

log = logging.getLogger(__name__)

PART = "reload"
# Any other needs a restart.
LIVE_FLAGS = (
    "debug",
    "expect_gpus",
    "idle_after",
    "names_for_local_users",
    "names_on_metrics",
    "recorder_mb",
    "watch_health",
)


class Reloader:
    def __init__(self, engine: Engine, modules: Modules, options: Options) -> None:
        """Also without a file, so that what an earlier engine's file declared goes."""
        self._engine = engine
        self._node = engine.node
        self._modules = modules
        self._at_start = options
        self._is_due = False
        self._is_running = False
        self._node.amend(partial(with_declarations, wanted=options.config.declarations))
        self._apply(options)
        if options.config_path:
            self._node.config_status = ConfigStatus()
            engine.spawn(self._check_actions(options), PART)

    def reload(self) -> None:
        """Signals that come during a reload make one more."""
        self._is_due = True
        if self._at_start.config_path and not self._is_running and not self._engine.is_stopping:
            self._is_running = True
            self._engine.spawn(self._run(), PART)

    async def _run(self) -> None:
        try:
            while self._is_due:
                self._is_due = False
                await self._reload_once()
        finally:
            self._is_running = False

    async def _reload_once(self) -> None:
        try:
            options = await asyncio.to_thread(self._at_start.read_again)
            await self._engine.change(partial(redeclare, wanted=options.config.declarations))
        except BadOptions as error:
            # The cause may quote the file, which has secrets, and anyone can read the journal.
            log.warning("%s", error)
            path = str(self._at_start.config_path)
            line = re.match(rf"{re.escape(path)}:[0-9]+", str(error))
            self._refuse(f"{line[0] if line else path}: the engine's log and --check have the cause")
            return
        except Refusal as refusal:
            self._refuse(str(refusal))
            return
        self._apply(options)
        self._engine.refresh()
        await self._modules.settings.wait()
        changed = changed_keys(self._at_start.config.flags, options.config.flags)
        keys = tuple(f"flags.{key}" for key in changed if key not in LIVE_FLAGS)
        message = f"{options.config_path} is reloaded"
        if keys:
            message += f", but these keys need a restart: {', '.join(keys)}"
        self._report(ConfigStatus(needs_restart=keys), "reload_partial" if keys else "reloaded", message)
        await self._check_actions(options)

    def _apply(self, options: Options) -> None:
        node = self._node
        node.expected = options.config.expected
        node.thresholds = options.config.thresholds
        node.ignored = options.config.ignored
        self._modules.tenants.settings = options.tenants
        node.expected_gpus = options.expect_gpus
        self._modules.recorder.archive.limit_mb = options.recorder_mb
        self._modules.settings.configure(options.config.declarations.file, options.config.settings)
        self._modules.health.watch_all("--watch-health", options.watch_health)
        if self._modules.repairs:
            self._modules.health.watch_all("--scheduler", True)
            self._modules.repairs.configure(self._at_start.repair, options.config.repair)
        set_debug(options.debug)
        for notice in options.config.notices:
            log.warning("%s", notice)

    def _refuse(self, cause: str) -> None:
        status = (self._node.config_status or ConfigStatus())._replace(was_refused=True)
        self._report(status, "reload_refused", f"the configuration stays as it was: {cause}")

    def _report(self, status: ConfigStatus, kind: str, message: str) -> None:
        self._node.config_status = status
        data = {"file": str(self._at_start.config_path), "needs_restart": ",".join(status.needs_restart)}
        self._node.notices.append(Notice(kind, message, data=data))
        self._engine.refresh()

    async def _check_actions(self, options: Options) -> None:
        """Only a warning: a name server that is late at a boot must not keep the node unmonitored."""
        for group, policy in options.config.declarations.policies.items():
            try:
                await self._modules.actions.validate(policy)
            except Refusal as refusal:
                log.warning("%s, the policy of the group %s: %s", options.config_path, group, refusal)

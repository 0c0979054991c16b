"""Job and process statistics. They are added up as the samples arrive, so no report depends on a history."""

from hostengine.modules.jobs.records import Jobs
from hostengine.modules.jobs.report import entry, report

__all__ = ["Jobs", "entry", "report"]

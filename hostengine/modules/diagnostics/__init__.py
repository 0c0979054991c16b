"""Diagnostics: checks through NVML, and loads that worker processes put on the GPUs while the engine watches."""

from hostengine.modules.diagnostics.leases import Lease
from hostengine.modules.diagnostics.plan import DiagnosticRequest, describe_tests
from hostengine.modules.diagnostics.report import EndedTest
from hostengine.modules.diagnostics.runs import REPORTS, Diagnostics

__all__ = ["REPORTS", "DiagnosticRequest", "Diagnostics", "EndedTest", "Lease", "describe_tests"]

"""Who is on each GPU, who was a moment ago, and who holds one without using it."""

from hostengine.modules.tenants.report import idle_view
from hostengine.modules.tenants.settings import TenantSettings
from hostengine.modules.tenants.tenants import Tenants

__all__ = ["TenantSettings", "Tenants", "idle_view"]

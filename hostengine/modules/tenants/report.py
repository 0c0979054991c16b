"""Tenants as clients see them, with every name. The services hide what a caller may not see."""

from dcgmi_py import types
from hostengine.core.node import Node
from hostengine.core.tenant import UNKNOWN
from hostengine.engine.journal import tenant_view
from hostengine.modules.tenants.idle import IdleGpu


def idle_view(node: Node, idle: IdleGpu, now: float) -> types.IdleGpu:
    gpu = node.registry.gpus[idle.gpu]
    return types.IdleGpu(
        gpu=gpu.id,
        uuid=gpu.uuid,
        idle_s=round(now - idle.since),
        tenants=[tenant_view(tenant) for tenant in idle.tenants if tenant != UNKNOWN],
        hidden_tenants=0,
    )

"""Resets GPUs with nvidia-smi, which a card with NVLinks needs."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from hostengine.core.definitions import Definitions
from hostengine.core.errors import Refusal
from hostengine.engine import Engine
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.stored import FABRIC_LACKS_RESET, STOPPED
from hostengine.modules.devices.tools import NVIDIA_SMI, Tools


async def reset_by_smi(engine: Engine, cards: Cards, tools: Tools, bus_ids: Collection[str], is_all: bool) -> None:
    node = engine.node
    selection = () if is_all else ("-i", ",".join(bus_ids))
    try:
        async with cards.driver_closed():
            await tools.run(NVIDIA_SMI, "-r", *selection, deadline=cards.deadline)
            engine.read_kernel_log()  # What was logged before the reset ends with it.
            engine.step()
            node.on_reset(bus_ids, is_all)
    except Refusal:
        if is_all and node.definitions.value(STOPPED).owes_reset:
            node.amend(partial(after_fabric_reset, False))
        raise
    if is_all:
        node.amend(partial(after_fabric_reset, True))


def after_fabric_reset(has_worked: bool, old: Definitions) -> Definitions:
    new = old.with_value(STOPPED, replace(old.value(STOPPED), owes_reset=False))
    return new.with_value(FABRIC_LACKS_RESET, not has_worked)

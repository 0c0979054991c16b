"""What must hold before a reset counts as done."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

from hostengine.core.entity import State
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing, named
from hostengine.core.node import Node
from hostengine.core.records import LINKS
from hostengine.engine import Engine
from hostengine.modules.devices.cards import Cards

RECOVERY = named("GPU_RECOVERY_ACTION")
REGISTRATION = named("FABRIC_MANAGER_STATUS")
UNDER_WAY = 2
REGISTRATION_S = 90
TRAINING_S = 30
ANSWER_S = 30  # For NVML to start again, however late the operation is.


@asynccontextmanager
async def health_held(engine: Engine, is_needed: bool = True) -> AsyncIterator[None]:
    """Meanwhile a stopped daemon, links that train and values that are missing are the engine's own doing."""
    engine.node.is_in_reset = is_needed
    engine.node.revision += 1
    try:
        yield
    finally:
        try:
            if is_needed and not engine.is_stopping:
                await engine.until(lambda: _is_sampling(engine.node) or engine.node.is_detach_requested, ANSWER_S)
        finally:
            engine.node.is_in_reset = False
            engine.node.revision += 1
            engine.refresh()


async def require_answers(engine: Engine, cards: Cards, bus_ids: Collection[str]) -> None:
    def all_answer() -> bool:
        gpus = [cards.attached_in(bus_id) for bus_id in bus_ids]
        return _is_sampling(engine.node) and all(gpu and gpu.state is State.OK for gpu in gpus)

    if not engine.node.definitions.is_driver_detached:
        cards.deadline = max(cards.deadline, time.monotonic() + ANSWER_S)
        await cards.until(all_answer, "a GPU does not answer after its reset")


async def wait_for_links(engine: Engine, cards: Cards, links_before: Mapping[str, int]) -> None:
    """They take some seconds to train. Health judges those that stay down."""
    deadline = time.monotonic() + TRAINING_S
    for bus_id, before in links_before.items():
        while before and (gpu := cards.attached_in(bus_id)) and time.monotonic() < deadline:
            links: Any = (await engine.requests.send(gpu, [LINKS.id])).values[LINKS.id]
            if not isinstance(links, Missing) and sum(link.is_up is True for link in links) >= before:
                break
            await asyncio.sleep(1)


async def require_registered(engine: Engine, cards: Cards, bus_ids: Collection[str]) -> None:
    """Only waits for a registration that is under way. Health judges its outcome."""
    deadline = time.monotonic() + REGISTRATION_S
    for bus_id in () if engine.node.is_fabric_shared else bus_ids:
        while await _read(engine, cards, bus_id, REGISTRATION) == UNDER_WAY:
            if time.monotonic() > deadline:
                raise Refusal(Code.NO_ANSWER, f"the GPU at {bus_id} has not joined the fabric in {REGISTRATION_S} s")
            await asyncio.sleep(1)


async def require_recovered(engine: Engine, cards: Cards, bus_ids: Collection[str]) -> None:
    for bus_id in bus_ids:
        if await _read(engine, cards, bus_id, RECOVERY):
            raise Refusal(Code.NO_ANSWER, "the driver still asks for a recovery: reboot the node")


def _is_sampling(node: Node) -> bool:
    main = node.supervisor.main
    return main is not None and main.settled_at is not None and main.stopped_at is None


async def _read(engine: Engine, cards: Cards, bus_id: str, field: int) -> int | None:
    gpu = cards.attached_in(bus_id)
    value = (await engine.requests.send(gpu, [field])).values[field] if gpu else None
    return value if isinstance(value, int) else None

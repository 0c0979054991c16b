"""Whose turn it is.

A waiter keeps later requests off every GPU that it could use, so a large request is not starved by small ones. One that
is at its quota holds nobody up, and one that needs a broken GPU does so only briefly.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from hostengine.core.errors import Code, Refusal
from hostengine.core.selection import Chooser, Claims, Obstacle, Verdict
from hostengine.modules.reservations.stored import Reservation


class Quota(NamedTuple):
    """For each user who is not an admin. None is no limit."""

    gpus: int | None = None
    seconds: int | None = None


class Delay(NamedTuple):
    """Why a request gets no GPUs now."""

    refusal: Refusal
    wanted: int
    awaited: frozenset[str] = frozenset()  # The UUIDs that it could use.
    is_stuck: bool = False  # They are too few, as the rest are out of service.
    is_hopeless: bool = False


def claims_of(held: Iterable[Reservation], awaited: Collection[str], may_share: bool) -> Claims:
    reserved: set[str] = set()
    promised: Counter[str] = Counter()
    for each in held:
        if each.is_shared and may_share:
            promised.update(dict.fromkeys(each.uuids, each.wish.min_free_mib))
        else:
            reserved.update(each.uuids)
    return Claims(reserved, promised.keys(), awaited, promised)


async def serve(
    request: Reservation, held: Collection[Reservation], awaited: Collection[str], quota: Quota, chooser: Chooser
) -> tuple[str, ...] | Delay:
    """The UUIDs that the request gets now, or why it must wait."""
    claims = claims_of(held, awaited, request.is_shared)
    verdict = chooser.judge(request.wish, claims)
    if request.has_quota and quota.gpus:
        own = sum(len(each.uuids) for each in held if each.uid == request.uid)
        if own + verdict.wanted > quota.gpus:
            message = f"a user may have {quota.gpus} GPUs reserved at a time: you have {own}, and want {verdict.wanted}"
            is_hopeless = verdict.wanted > quota.gpus or _is_hopeless(verdict)
            return Delay(Refusal(Code.TOO_FEW_GPUS, message), verdict.wanted, is_hopeless=is_hopeless)
    if verdict.is_met:
        return tuple(str(gpu.uuid) for gpu in await chooser.pick(request.wish, claims, verdict))
    usable = frozenset(str(gpu.uuid) for gpu in verdict.fit_but_for(Obstacle.TAKEN))
    is_stuck = 0 < len(usable) < verdict.wanted
    return Delay(chooser.too_few(verdict), verdict.wanted, usable, is_stuck, _is_hopeless(verdict))


def waits_for_itself(request: Reservation, delay: Delay, held: Iterable[Reservation], lineage: Collection[int]) -> bool:
    """Whether it needs a GPU of a command that it runs under. `lineage` has its pid and those of its ancestors."""
    above = [each for each in held if each.process and each.process.pid in lineage]
    own = claims_of(above, (), request.is_shared).reserved
    others = delay.awaited.difference(own)
    return len(others) < delay.wanted <= len(delay.awaited)


def granted(request: Reservation, uuids: tuple[str, ...], quota: Quota, now: float) -> Reservation:
    seconds = request.hold_s or (quota.seconds if request.has_quota else None)
    process = None if request.hold_s else request.process
    return replace(request, uuids=uuids, since=now, process=process, deadline=now + seconds if seconds else None)


def _is_hopeless(verdict: Verdict) -> bool:
    return len(verdict.fit_but_for(Obstacle.TAKEN, Obstacle.OUT_OF_SERVICE)) < verdict.wanted

"""The state and the errors of one GPU's NVLinks."""

from typing import Literal

from dcgmi_py import types
from hostengine.core.fields import Missing, named
from hostengine.core.inventory import Gpu
from hostengine.core.names import require_attached
from hostengine.core.node import Node
from hostengine.core.records import LINKS, Link
from hostengine.engine.readings import reading
from hostengine.engine.requests import ReadFields
from hostengine.modules.topology.paths import links_in

MIG = named("MIG_MODE")
COUNTED_LINKS = 18  # Those that have fields of their own.
LINK_ERRORS = {"crc_flit": "CRC_FLIT", "crc_data": "CRC_DATA", "replay": "REPLAY", "recovery": "RECOVERY"}
GPU_ERRORS = (1204, 1205, 1206, 1207, 1208, 1209, 1214, 1216, 1218, 1219, 1210)  # From Blackwell on.


async def nvlinks(node: Node, gpu: Gpu, read: ReadFields) -> types.NvLinks:
    require_attached([gpu])
    counters = [
        {name: named(f"NVLINK_{kind}_ERROR_L{number}_TOTAL") for name, kind in LINK_ERRORS.items()}
        for number in range(COUNTED_LINKS)
    ]
    wanted = [LINKS.id, MIG, *GPU_ERRORS, *(field for fields in counters for field in fields.values())]
    values = await read(gpu, wanted)
    ids = {peer.binding.bus_id: peer.id for peer in node.inventory.attached}

    def view(link: Link) -> types.NvLink:
        own = counters[link.number] if link.number < COUNTED_LINKS else {}
        found = {name: values[field] for name, field in own.items()}
        return types.NvLink(
            link=link.number,
            state=_state(link, has_mig=values[MIG] == 1),
            switched=link.is_switched,
            peer=ids.get(link.remote or ""),
            errors={name: int(count) for name, count in found.items() if not isinstance(count, str)},
            missing={name: reason for name, reason in found.items() if isinstance(reason, Missing)},
        )

    links = values[LINKS.id]
    return types.NvLinks(
        gpu=gpu.id,
        links=[view(link) for link in links_in(values) or ()],
        reason=links if isinstance(links, Missing) else None,
        errors=[reading(field, values[field]) for field in GPU_ERRORS],
    )


async def count_nvlinks(gpu: Gpu, read: ReadFields) -> types.NvLinkCount:
    values = await read(gpu, [LINKS.id, MIG])
    links = values[LINKS.id]
    if isinstance(links, Missing):
        return types.NvLinkCount(gpu=gpu.id, up=None, reason=links)
    states = [_state(link, has_mig=values[MIG] == 1) for link in links_in(values) or ()]
    reason = next((state for state in states if state in ("disabled", "unknown")), None)
    return types.NvLinkCount(gpu=gpu.id, up=None if reason else states.count("up"), reason=reason)


def _state(link: Link, has_mig: bool) -> Literal["up", "down", "disabled", "unknown"]:
    if link.is_up is None:
        return "unknown"
    if link.is_up:
        return "up"
    return "disabled" if has_mig else "down"

"""What the connections of all ports and of the socket share."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_address

from hostengine.dcgm.connection import DcgmConnection, Ended
from hostengine.dcgm.memory import Memory
from hostengine.dcgm.refusals import Refusals
from hostengine.services import Caller, Services


class DcgmServer:
    def __init__(
        self, services: Services, trusted: Sequence[IPv4Network | IPv6Network], counts: Counter[tuple[str, str]]
    ) -> None:
        self._services = services
        self._trusted = trusted
        self._refusals = Refusals(counts)
        self._admins_memory = Memory()
        self._others_memory = Memory()

    def connect(self, transport: asyncio.Transport, caller: Caller, ended: Ended) -> DcgmConnection:
        if caller.address:
            address = ip_address(caller.address.removeprefix("::ffff:"))
            caller = replace(caller, is_trusted=any(address in network for network in self._trusted))
        memory = self._admins_memory if caller.is_admin else self._others_memory
        return DcgmConnection(self._services, self._refusals, memory, transport, caller, ended)

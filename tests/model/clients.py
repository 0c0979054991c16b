"""A client of each protocol. REST's enters at the ASGI app, and DCGM's at the connection, as bytes.

Each operation returns its answer, or raises the model's `Refused` with REST's code or DCGM's status.
"""

import asyncio
import ctypes
import json
from urllib.parse import urlencode

from hostengine.dcgm.framing import HEADER, MAGIC, Kind, frame
from hostengine.dcgm.layouts import version_word
from hostengine.services import Caller, Connection, WireProtocol
from tests.dcgm.client import CORE, DcgmClient
from tests.model.model.alarms import CLEAR_AFTER_S, LIMIT_C
from tests.model.model.callers import LOOPBACK
from tests.model.model.entities import is_port
from tests.model.model.gpus import HISTORY_S
from tests.model.model.refusals import Refused

TOKEN = "right"
CONDITIONS = {"max_temperature_c": LIMIT_C, "xid": True}

# As dcgm_structs.h has them.
HEALTH, POLICY = 4, 5
GPU, SWITCH, CONNECTX = 1, 3, 9
EMPTY_GROUP = 1
SYSTEM_BITS = {"memory": 0x10, "thermal": 0x80, "network": 0x1000}
CONDITION_PLACES = {"max_temperature_c": 3, "xid": 6}
GPU_STATUSES = {"ok": 1, "lost": 4, "hung": 4, "detached": 7}
BADPARAM = -1
STATUSES = {
    "unknown_gpu": BADPARAM,
    "not_a_member": BADPARAM,
    "duplicate": BADPARAM,
    "unknown_group": -5,
    "unknown_field_group": -14,
    "built_in": -5,
    "unauthorized": -17,
    "conflict": -34,
    "detached": -67,
}


class Rest:
    def __init__(self, app, caller):
        self._app = app
        self._client = (caller.peer, 50000) if caller.uid is None else ("uid", caller.uid)
        self._headers = [(b"host", b"localhost")]
        if caller.token:
            self._headers.append((b"authorization", f"Bearer {caller.token}".encode()))

    @staticmethod
    def refusal(operation, code):
        return code

    async def ask(self, method, path, body=None, **query):
        content = b"" if body is None else json.dumps(body).encode()
        scope = {
            "type": "http",
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": f"/v1{path}",
            "raw_path": f"/v1{path}".encode(),
            "query_string": urlencode(query).encode(),
            "headers": [*self._headers, (b"content-length", str(len(content)).encode())],
            "client": self._client,
            "server": (LOOPBACK, 5555),
        }
        unread, sent = [{"type": "http.request", "body": content}], []

        async def receive():
            return unread.pop() if unread else await asyncio.Future()

        async def send(message):
            sent.append(message)

        await self._app(scope, receive, send)
        answer = json.loads(b"".join(message.get("body", b"") for message in sent) or b"null")
        if sent[0]["status"] >= 400:
            raise Refused(answer["code"])
        return answer

    async def create_group(self, members):
        return (await self.ask("POST", "/groups", {"name": "team", "entities": members}))["id"]

    async def add_member(self, group, member):
        await self.ask("POST", f"/groups/{group}/entities", {"entities": [member]})

    async def remove_member(self, group, name):
        await self.ask("DELETE", f"/groups/{group}/entities", entities=name)

    async def delete_group(self, group):
        await self.ask("DELETE", f"/groups/{group}")

    async def create_watch(self, group, field, interval_s):
        new = {"group": group, "fields": [field], "interval_s": interval_s, "max_age_s": HISTORY_S}
        await self.ask("POST", "/watches", new)

    async def create_field_group(self, name, field):
        return (await self.ask("POST", "/field-groups", {"name": name, "fields": [field]}))["id"]

    async def delete_field_group(self, number):
        await self.ask("DELETE", f"/field-groups/{number}")

    async def delete_watch(self, number):
        await self.ask("DELETE", f"/watches/{number}")

    async def set_policy(self, group, names):
        new = {"conditions": {name: CONDITIONS[name] for name in sorted(names)}, "clear_after_s": CLEAR_AFTER_S}
        await self.ask("PUT" if names else "DELETE", f"/groups/{group}/policy", new if names else None)

    async def set_health(self, group, systems):
        await self.ask("PUT", f"/groups/{group}/health", {"systems": sorted(systems), "interval_s": 1})

    async def forget_slot(self, slot):
        await self.ask("DELETE", f"/slots/{slot}")

    async def forget_entity(self, name):
        await self.ask("DELETE", f"/remembered/{name}")

    async def detach(self):
        await self.ask("POST", "/driver/detach")

    async def attach(self):
        await self.ask("POST", "/driver/attach")

    async def approve(self, number):
        await self.ask("POST", f"/repairs/{number}/approve")

    async def cancel(self, number, resumes):
        await self.ask("POST", f"/repairs/{number}/cancel", {"resume": resumes})

    async def end(self, number):
        await self.ask("DELETE", f"/reservations/{number}")


class Dcgm(asyncio.Transport):
    """It is its connection's transport too. Entities go by the numbers that the model has for them."""

    def __init__(self, server, caller, model, field_groups):
        super().__init__()
        self._server, self._caller, self._model, self._field_groups = server, caller, model, field_groups
        self._connection = None
        self._replies = {}
        self._request = 0

    @staticmethod
    def refusal(operation, code):
        return BADPARAM if (operation, code) == ("add_member", "detached") else STATUSES[code]

    # The transport.

    def write(self, data):
        magic, request, length, kind, status = HEADER.unpack_from(data)
        assert (magic, length, kind) == (MAGIC, len(data) - HEADER.size, Kind.COMMAND)
        self._replies.pop(request).set_result((status, data[HEADER.size :]))

    def is_closing(self):
        return self._connection.is_dropped

    def abort(self, *limits):
        """There is no socket, and so no buffer."""

    set_write_buffer_limits = pause_reading = resume_reading = abort

    def disconnect(self):
        self._connection.connection_lost(None)

    async def leave_during(self, request, passes):
        asking = asyncio.create_task(request)
        for _ in range(1 + passes):
            await asyncio.sleep(0)
        self.disconnect()
        asking.cancel()

    async def _ask(self, message, result=None):
        """`result` is the member that has the command's status, if the header does not."""
        if not self._connection:
            await self._log_in()
        self._request += 1
        reply = self._replies[self._request] = asyncio.get_running_loop().create_future()
        data = frame(self._request, Kind.COMMAND, 0, bytes(message))
        self._connection.data_received(data[:10])
        self._connection.data_received(data[10:])
        status, body = await reply
        ctypes.memmove(ctypes.addressof(message), bytes(body), ctypes.sizeof(message))
        if status := status or (result and result.cmdRet):
            raise Refused(status)

    async def _log_in(self):
        caller = self._caller
        address = caller.peer if caller.uid is None else None
        peer = Caller(WireProtocol.DCGM, Connection(), uid=caller.uid, address=address)
        self._connection = self._server.connect(self, peer, lambda connection: None)
        login = DcgmClient.message(CORE, 36, "dcgm_core_msg_client_login_v1", 1)
        login.info.persistAfterDisconnect = caller.persists
        await self._ask(login, login.info)

    # The operations.

    def pair(self, member):
        """A GPU by its id or its UUID, or another entity by its name."""
        if member in self._model.entities.listed:
            return CONNECTX if is_port(member) else SWITCH, self._model.entities.number(member)
        return GPU, next((gpu.id for gpu in self._model.gpus.values() if gpu.uuid == member), member)

    async def create_group(self, members):
        message = DcgmClient.message(CORE, 11, "dcgm_core_msg_create_group_v1", 1)
        message.cg.groupType, message.cg.groupName = EMPTY_GROUP, b"team"
        await self._ask(message, message.cg)
        return message.cg.newGroupId

    async def add_member(self, group, member):
        await self._change_member(35, group, member)

    async def remove_member(self, group, name):
        await self._change_member(12, group, name)

    async def _change_member(self, subcommand, group, member):
        message = DcgmClient.message(CORE, subcommand, "dcgm_core_msg_add_remove_entity_v1", 1)
        message.re.groupId = group
        message.re.entityGroupId, message.re.entityId = self.pair(member)
        await self._ask(message, message.re)

    async def delete_group(self, group):
        message = DcgmClient.message(CORE, 13, "dcgm_core_msg_group_destroy_v1", 1)
        message.gd.groupId = group
        await self._ask(message, message.gd)

    async def create_field_group(self, name, field):
        message = _field_group_message(38)
        new = message.info.fg
        new.fieldGroupName, new.numFieldIds, new.fieldIds[0] = name.encode(), 1, field
        await self._ask(message, message.info)
        return new.fieldGroupId

    async def delete_field_group(self, number):
        message = _field_group_message(39)
        message.info.fg.fieldGroupId = number
        await self._ask(message, message.info)

    async def create_watch(self, group, field, interval_s):
        await self._watch(29, group, field, interval_s)

    async def unwatch(self, group, field):
        await self._watch(30, group, field, 0)

    async def _watch(self, subcommand, group, field, interval_s):
        message = DcgmClient.message(CORE, subcommand, "dcgm_core_msg_watch_fields_v1", 1)
        asked = message.watchInfo
        asked.groupId, asked.fieldGroupId = group, self._field_groups[field]
        asked.updateFreq, asked.maxKeepAge = int(interval_s * 1e6), HISTORY_S
        await self._ask(message, asked)

    async def set_policy(self, group, names):
        message = DcgmClient.message(POLICY, 2, "dcgm_policy_msg_set_policy_v1", 1)
        message.groupId, message.policy.version = group, version_word("dcgmPolicy_v1", 1)
        for name in names:
            message.policy.condition |= 1 << CONDITION_PLACES[name]
            message.policy.parms[CONDITION_PLACES[name]].val.llval = CONDITIONS[name]
        await self._ask(message)

    async def set_health(self, group, systems):
        message = DcgmClient.message(HEALTH, 8, "dcgm_health_msg_set_systems_v2", 2)
        asked = message.healthSet
        asked.groupId, asked.systems, asked.updateInterval = group, sum(map(SYSTEM_BITS.get, systems)), 10**6
        await self._ask(message)

    async def detach(self):
        await self._ask(DcgmClient.message(CORE, 76, "dcgm_core_msg_detach_driver_v1", 1))

    async def attach(self):
        await self._ask(DcgmClient.message(CORE, 75, "dcgm_core_msg_attach_driver_v1", 1))

    async def groups(self):
        message = DcgmClient.message(CORE, 15, "dcgm_core_msg_group_get_all_ids_v1", 1)
        await self._ask(message, message.groups)
        return list(message.groups.groupIds[: message.groups.numGroups])

    async def members(self, group):
        message = DcgmClient.message(CORE, 16, "dcgm_core_msg_group_get_info_v1", 1)
        message.gi.groupId = group
        await self._ask(message, message.gi)
        info = message.gi.groupInfo
        return {(each.entityGroupId, each.entityId) for each in info.entityList[: info.count]}

    async def status(self, gpu):
        message = DcgmClient.message(CORE, 9, "dcgm_core_msg_get_gpu_status_v1", 1)
        message.gpuId = gpu
        await self._ask(message)
        return message.status

    async def systems(self, group):
        message = DcgmClient.message(HEALTH, 1, "dcgm_health_msg_get_systems_v1", 1)
        message.groupId = group
        await self._ask(message)
        return {system for system, bit in SYSTEM_BITS.items() if message.systems & bit}


def _field_group_message(subcommand):
    message = DcgmClient.message(CORE, subcommand, "dcgm_core_msg_fieldgroup_op_v1", 1)
    message.info.fg.version = version_word("dcgmFieldGroupInfo_v1", 1)
    return message

"""The tests' client, with the commands for watches and values."""

import struct
from typing import NamedTuple

from tests.dcgm.client import CORE, DcgmClient

NODE, GPU, SWITCH, INSTANCE, LINK = 0, 1, 3, 4, 6
ALL_GPUS = 0x7FFFFFFF
LATEST_COMMANDS = {1: 22, 2: 52, 3: 63, 4: 79}
ENTRY = struct.Struct("<HBcbBHqI4x")


class Entry(NamedTuple):
    entity: tuple
    field: int
    status: int
    time: int
    value: object


def entries_in(buffer):
    found = []
    start = 0
    while start < len(buffer):
        length, version, kind, status, group, field, time, entity = ENTRY.unpack_from(buffer, start)
        assert version == 1
        value = buffer[start + ENTRY.size : start + length]
        if kind == b"s":
            assert value.endswith(b"\0")
            value = value[:-1].decode()
        elif kind != b"b":
            (value,) = struct.unpack("<q" if kind == b"i" else "<d", value)
        found.append(Entry((group, entity), field, status, time, value))
        start += length
    return found


class ValueClient(DcgmClient):
    def call(self, subcommand, name, version, member, has_buffer=False, **values):
        """Returns that member of the reply."""
        message = self.message(CORE, subcommand, f"dcgm_core_msg_{name}_v{version}", version, has_buffer)
        asked = getattr(message, member)
        for key, value in values.items():
            assert hasattr(asked, key)
            if isinstance(value, list):
                getattr(asked, key)[: len(value)] = value
            else:
                setattr(asked, key, value)
        assert self.ask(message) in (0, asked.cmdRet)
        return asked

    def watch_group(self, field_group, group=ALL_GPUS, interval_s=0.05, age_s=60, samples=0, subcommand=29):
        timing = {"updateFreq": round(interval_s * 1e6), "maxKeepAge": age_s, "maxKeepSamples": samples}
        ids = {"groupId": group, "fieldGroupId": field_group}
        return self.call(subcommand, "watch_fields", 1, "watchInfo", **ids, **timing).cmdRet

    def watch(self, entity, field, interval_s=0.05, age_s=60):
        asked = {"entityGroupId": entity[0], "entityId": entity[1], "fieldId": field}
        return self.call(53, "watch_field_value", 2, "fv", updateFreq=int(interval_s * 1e6), maxKeepAge=age_s, **asked)

    def unwatch(self, entity, field):
        asked = {"entityGroupId": entity[0], "gpuId": entity[1], "fieldId": field}
        return self.call(26, "unwatch_field_value", 1, "uf", **asked).cmdRet

    def update_all(self):
        return self.call(25, "update_all_fields", 1, "uf", waitForUpdate=1).cmdRet

    def ask_latest(self, entities=(), fields=(), is_live=False, version=4, **others):
        """Returns the code, and leaves the entries in `self.buffer`."""
        asked = {"entities": list(entities), "entitiesCount": len(entities), "flags": is_live}
        asked |= {"fieldIdList": list(fields), "fieldIdCount": len(fields)} | others
        reply = self.call(LATEST_COMMANDS[version], "entities_get_latest_values", version, "ev", True, **asked)
        assert reply.bufferSize == len(self.buffer)
        return reply.cmdRet

    def latest(self, *arguments, **options):
        assert self.ask_latest(*arguments, **options) == 0
        return entries_in(self.buffer)

    def history(self, entity, field, version=2, **others):
        """Returns the entries, or else the code."""
        asked = {"entityGroupId": entity[0], "entityId": entity[1], "fieldId": field, "order": 1, "count": 10**6}
        subcommand = 54 if version == 2 else 23
        reply = self.call(subcommand, "get_multiple_values_for_field", version, "fv", True, **asked | others)
        entries = entries_in(self.buffer)
        assert (reply.count, reply.bufferSize) == (len(entries), len(self.buffer))
        return reply.cmdRet or entries

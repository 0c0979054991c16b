"""A small client of DCGM's protocol."""

import ctypes
import socket

from hostengine.dcgm.framing import HEADER, MAGIC, Kind, frame
from hostengine.dcgm.layouts import layout, version_word

CORE = 0


class DcgmClient:
    def __init__(self, address, persists=False, source=None):
        """`address` is HOST:PORT, or the path of a Unix socket. `source` is the address to call from."""
        host, is_tcp, port = str(address).partition(":")
        self.socket = socket.socket(socket.AF_INET if is_tcp else socket.AF_UNIX)
        self.socket.settimeout(30)
        if source:
            self.socket.bind((source, 0))
        self.socket.connect((host, int(port)) if is_tcp else host)
        self.notifications = []
        self._request = 0
        login = self.message(CORE, 36, "dcgm_core_msg_client_login_v1", 1)
        login.info.persistAfterDisconnect = persists
        try:
            assert self.ask(login) == 0
        except BaseException:
            self.socket.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    @staticmethod
    def message(module, subcommand, struct, version, has_buffer=False):
        message = layout(struct, has_buffer)()
        message.header.length = ctypes.sizeof(message)
        message.header.moduleId = module
        message.header.subCommand = subcommand
        message.header.version = version_word(struct, version)
        return message

    def ask(self, message):
        """Returns the header's status. The reply fills `message`, and what follows that is in `self.buffer`."""
        self._request += 1
        self.socket.sendall(frame(self._request, Kind.COMMAND, 0, bytes(message)))
        while True:
            request, kind, status, body = self.receive()
            if kind == Kind.COMMAND:
                break
            self.notifications.append((request, kind, body))
        size = ctypes.sizeof(message)
        assert (request, len(body) >= size) == (self._request, True)
        ctypes.memmove(ctypes.addressof(message), body, size)
        self.buffer = body[size:]
        return status

    def receive(self):
        header = self._read(HEADER.size)
        magic, request, length, kind, status = HEADER.unpack(header)
        assert magic == MAGIC, header.decode("latin-1")
        return request, kind, status, self._read(length)

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            part = self.socket.recv(size - len(data))
            if not part:
                raise ConnectionError("the engine has closed the connection")
            data += part
        return bytes(data)

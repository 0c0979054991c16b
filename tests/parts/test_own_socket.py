"""A client that is given a port makes a user's changes on that engine's socket, and on no other's."""

import pytest

from dcgmi_py import Client, Refused
from dcgmi_py.transport import Transport


@pytest.mark.parametrize("difference", [{}, {"hostname": "other"}, {"engine_started": 2.0}])
def test_a_forwarded_port_does_not_lead_to_the_local_engine(monkeypatch, difference):
    node = {"hostname": "node", "engine_started": 1.0, "socket": "/nowhere/socket"}

    def request(transport, method, *_):
        if method == "GET":
            return node | difference if transport._socket_path else node
        if not transport._socket_path:
            raise Refused(401, "unauthorized", "this needs the token")
        return {"id": 1}

    monkeypatch.setattr(Transport, "request", request)
    if difference:
        with pytest.raises(Refused, match=r"is not the one at /nowhere/socket here.*needs the token"):
            Client().reserve(1, hold_s=60)
    else:
        assert Client().reserve(1, hold_s=60) == {"id": 1}

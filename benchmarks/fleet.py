"""`dcgmi_py fleet status` on 1,000 endpoints on loopback: `python -m benchmarks.fleet`.

Those that answer repeat what one simulated engine has said, so this measures the command and not the engines.
"""

import asyncio
import json
import resource
import socket
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from tests.harness import Engine, command, until

ENDPOINTS = 1000
REFUSING = 50
SILENT = 50
ROUTES = ("/v1/health", "/v1/driver", "/v1/expectation", "/v1/nvlinks")


class Repeater(asyncio.Protocol):
    def __init__(self, answers):
        self.answers = answers

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        body = self.answers[data.split()[1].decode()]
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def answers_of_an_engine():
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Path(folder), preset="h100").start()
        try:
            until(engine.reporting, list(range(8)))
            return {route: engine.http.get(route).raise_for_status().content for route in ROUTES}
        finally:
            engine.stop()


async def measure(answers):
    async with AsyncExitStack() as stack:
        links = [stack.enter_context(socket.socket()) for _ in range(ENDPOINTS)]
        for link in links:
            link.bind(("127.0.0.1", 0))
        for link in links[REFUSING : REFUSING + SILENT]:
            link.listen()
        hosts = ",".join(f"127.0.0.1:{link.getsockname()[1]}" for link in links)
        for link in links[REFUSING + SILENT :]:
            server = await asyncio.get_running_loop().create_server(lambda: Repeater(answers), sock=link)
            stack.callback(server.close)
        start = time.monotonic()
        words = [command("dcgmi_py"), "fleet", "status", "--hosts", hosts, "--format", "json"]
        process = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        seconds = time.monotonic() - start
    answered = sum(row["overall"] == "healthy" for row in json.loads(output))
    print(f"{ENDPOINTS} endpoints, of which {REFUSING} refuse and {SILENT} are silent: {seconds:.1f} s")
    print(f"{answered} of the {ENDPOINTS - REFUSING - SILENT} live ones were reported")


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(measure(answers_of_an_engine()))

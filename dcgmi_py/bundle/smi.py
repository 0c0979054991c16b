"""`nvidia-smi -q -x`, where it describes the engine's GPUs and may be run."""

import os
import socket
from xml.etree import ElementTree

from dcgmi_py import captured, types
from dcgmi_py.locations import API_PORT, is_loopback, split_address
from dcgmi_py.remote import is_remote

DEADLINE_S = 20


class NoReport(Exception):
    """Its argument says why."""


def require_allowed(node: types.Node, driver: types.Driver | None, address: str | None) -> None:
    if node["simulated"]:
        raise NoReport("the engine's GPUs are simulated")
    # A local port or socket may be forwarded to another machine.
    if not _is_local(address) or node["hostname"] not in (socket.gethostname(), os.environ.get("NODE_NAME")):
        raise NoReport("the engine is on another host: run `dcgmi_py bundle` there to include it")
    if not driver or driver["state"] not in ("attached", "hung"):
        raise NoReport("the driver is not attached, and nvidia-smi would load it or hold it open")


def _is_local(address: str | None) -> bool:
    if address is None or address.startswith("unix://"):
        return True
    if is_remote(address):
        return False
    host, _ = split_address(address.rpartition("://")[2].removesuffix("/"), API_PORT)
    return not host or is_loopback(host) or host == socket.gethostname()


def query(deadline_s: float = DEADLINE_S) -> ElementTree.Element:
    """The report, with each process's name cut down to its program."""
    try:
        done = captured.run(["nvidia-smi", "-q", "-x"], deadline_s)
    except TimeoutError as error:
        raise NoReport(str(error)) from None
    except OSError as error:
        raise NoReport(f"cannot run nvidia-smi: {error.strerror}") from None
    try:
        report = ElementTree.fromstring(done.stdout)
    except ElementTree.ParseError:
        complaint = (done.stderr or done.stdout).strip().partition("\n")[0]
        said = "its XML is damaged" if complaint.startswith("<") else complaint[:200]
        raise NoReport(f"nvidia-smi ended with {done.returncode}, and gave no report: {said}") from None
    for name in report.iter("process_name"):  # A program that sets its own title shows its arguments here.
        name.text = os.path.basename(next(iter((name.text or "").split()), ""))
    return report

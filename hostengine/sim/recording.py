"""Reads what `nvidia-smi -q -x` printed on a real node."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from dcgmi_py.text import read_text
from hostengine.core.host import parse_bus_id
from hostengine.sim import SimulationError
from hostengine.sim.world import MAX_SLOTS

MAX_BYTES = 16 * 2**20
MAX_TAGS = 800_000  # Each takes far more memory than its text.
OLDEST_DRIVER = 470

_START = "<nvidia_smi_log"
_END = "</nvidia_smi_log>"
_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])"
# nvidia-smi prints these beside its XML.
_UNABLE = "Unable to determine the device handle"
_NO_HANDLE = re.compile(rf"{_UNABLE} for GPU ?(?:\d+: )?{_ADDRESS}: ([^.\n<]+)", re.IGNORECASE)
_BAD_INFOROM = re.compile(rf"infoROM is corrupted at gpu {_ADDRESS}")


class RecordedGpu(NamedTuple):
    address: str  # As sysfs spells it.
    report: Element
    handle_error: str | None = None  # Why nvidia-smi could not open it. Its report is then empty.
    has_bad_inforom: bool = False

    def text(self, path: str) -> str:
        return self.report.findtext(path, "").strip()

    @property
    def uuid(self) -> str:
        """An error may stand in its place. NVML then gives that error, and this name stays within the simulator."""
        found = self.text("uuid")
        return found if re.fullmatch(r"GPU-\S+", found) else f"unknown-{self.address}"

    @property
    def minor(self) -> int | None:
        found = self.text("minor_number")
        return int(found) if re.fullmatch("[0-9]{1,3}", found) else None

    @property
    def device_id(self) -> int | None:
        found = re.fullmatch("(?:0x)?([0-9a-fA-F]{4})10[dD][eE]", self.text("pci/pci_device_id"))
        return int(found[1], 16) if found else None


class Recording(NamedTuple):
    text: str
    driver_version: str
    cuda_version: int | None  # As NVML gives it: 12080 is 12.8.
    gpus: dict[str, RecordedGpu]  # By address, in NVML's order.

    @property
    def name(self) -> str:
        """It follows the content, so that a changed file is another machine."""
        return f"recording-{hashlib.sha256(self.text.encode()).hexdigest()[:16]}"


def load(path: str | Path) -> Recording:
    text = read_text(path, SimulationError, MAX_BYTES, waits_for_pipe=True)
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # From a report that was pasted into a ticket and copied back.
    try:
        root = _document(text)
        return Recording(text.strip(), _driver_version(root), _cuda_version(root), _gpus(root, text))
    except SimulationError as error:
        raise SimulationError(f"cannot replay {path}: {error}") from None


def _document(text: str) -> Element:
    prolog, start, rest = text.partition(_START)
    if "<!ENTITY" in prolog:
        raise SimulationError("it declares XML entities, which nvidia-smi does not, and they are never expanded")
    if not start:
        raise SimulationError(f"{_what_else(text.strip())}: save the output of `nvidia-smi -q -x`")
    body, end, epilog = rest.partition(_END)
    if _START in epilog:
        raise SimulationError("it holds several reports: keep one")
    if not end:
        raise SimulationError(f"it is cut short, and has no {_END}")
    if body.count("<") > MAX_TAGS:
        raise SimulationError(f"it is over the limit of {MAX_TAGS:,} tags")
    try:
        # The parser never sees the DOCTYPE, so it has no entity to expand and no DTD to fetch. Line numbers stay.
        return ElementTree.fromstring("\n" * prolog.count("\n") + start + body + end)
    except ElementTree.ParseError as error:
        raise SimulationError(f"its XML is damaged: {error}") from None


def _what_else(text: str) -> str:
    if not text:
        return "it is empty"
    if re.search("<html|<!doctype html", text, re.IGNORECASE):
        return "it is a web page"
    if "NVSMI LOG" in text or "| NVIDIA-SMI" in text:
        return "it is nvidia-smi's plain text, not its XML"
    return f"it has no {_START}>, and starts with {text.splitlines()[0][:120]!r}"


def _version(root: Element, *tags: str) -> str | None:
    """Newer drivers use the second tag, and may put a remark after the number in the first."""
    for tag in tags:
        if found := re.match(r"\s*([0-9]{1,4}(\.[0-9]{1,4}){1,3})", root.findtext(tag, "")):
            return found[1]
    return None


def _driver_version(root: Element) -> str:
    version = _version(root, "driver_version", "kmd_version")
    if not version:
        raise SimulationError("it has no <driver_version> with a version number")
    if int(version.partition(".")[0]) < OLDEST_DRIVER:
        raise SimulationError(f"it is from driver {version}, and reports are read from driver {OLDEST_DRIVER} on")
    return version


def _cuda_version(root: Element) -> int | None:
    version = _version(root, "cuda_version", "cuda_umd_version")
    if not version:
        return None
    major, minor = version.split(".")[:2]
    return int(major) * 1000 + int(minor) * 10


def _gpus(root: Element, text: str) -> dict[str, RecordedGpu]:
    bad_inforoms = {_address(found) for found in _BAD_INFOROM.findall(text)}
    gpus: dict[str, RecordedGpu] = {}
    for number, report in enumerate(root.findall("gpu")):
        address = _address(report.get("id", "")) or _address(report.findtext("pci/pci_bus_id", ""))
        if not address:
            raise SimulationError(f"GPU {number} has no PCI address")
        if address in gpus:
            raise SimulationError(f"two GPUs have the address {address}")
        gpus[address] = RecordedGpu(address, report, has_bad_inforom=address in bad_inforoms)
    for found, error in _NO_HANDLE.findall(text):
        if address := _address(found):
            gpus.setdefault(address, RecordedGpu(address, Element("gpu"), error.strip()))
    if not gpus:
        raise SimulationError("it lists no GPU")
    _require_all(root, text, len(gpus))
    if len(gpus) > MAX_SLOTS:
        raise SimulationError(f"it lists {len(gpus)} GPUs, and the limit is {MAX_SLOTS}")
    if len({gpu.uuid for gpu in gpus.values()}) < len(gpus):
        raise SimulationError("two GPUs have the same UUID: if you mask them, keep them different")
    return gpus


def _require_all(root: Element, text: str, listed: int) -> None:
    """Without a GPU that nvidia-smi could not open, the node would look well. One alone was chosen with -i."""
    if text.count(_UNABLE) > len(_NO_HANDLE.findall(text)):
        raise SimulationError(f"it has a line {_UNABLE!r} that names no PCI address")
    counted = root.findtext("attached_gpus", "").strip()
    if re.fullmatch("[0-9]{1,4}", counted) and 1 < listed < int(counted):
        raise SimulationError(
            f"it counts {counted} GPUs and lists {listed}: save it with `2>&1`, or correct <attached_gpus>"
        )


def _address(text: str) -> str | None:
    bus_id = parse_bus_id(text.strip())
    if not bus_id:
        return None
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"

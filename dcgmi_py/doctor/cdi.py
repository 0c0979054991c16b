"""CDI specs: which device names a runtime can resolve, and which specs no longer fit the host."""

import os
import re
from collections.abc import Iterator, Sequence

from dcgmi_py.doctor import documents, driver
from dcgmi_py.doctor.findings import Finding, Verdict, all_of, any_of
from dcgmi_py.doctor.gpus import Gpus
from dcgmi_py.output import counted

FOLDERS = ("/etc/cdi", "/var/run/cdi")
KIND = r"[A-Za-z][\w.-]*/[A-Za-z][\w.-]*"
NVIDIA = "nvidia.com/gpu"
GENERATE = "Run `nvidia-ctk cdi generate --output={}` as root"


class Specs:
    def __init__(self, gpus: Gpus, folders: Sequence[str]) -> None:
        self._gpus, self._host = gpus, gpus.host
        self._devices: dict[str, Verdict] = {}
        self._has_unread = False
        self.findings: list[Finding] = []
        for folder in reversed(folders):  # A later folder wins.
            self._devices = self._read_folder(folder) | self._devices
        names = [name for name in self._devices if name.startswith(f"{NVIDIA}=")]
        self.nvidia = any_of(*map(self.resolve, names or [f"{NVIDIA}=all"]))
        if gpus.indexed and not names:
            self.findings.append(self.nvidia.finding("cdi", no="warning"))

    def resolve(self, name: str) -> Verdict:
        if name in self._devices:
            return self._devices[name]
        if self._has_unread:
            return Verdict(None, f"{name} is in none of the CDI specs that could be read", "Run this as root")
        kind = name.partition("=")[0]
        if known := [other.partition("=")[2] for other in self._devices if other.startswith(f"{kind}=")]:
            return Verdict(False, f"no CDI spec defines {name}", f"Use one of {', '.join(known)}")
        remedy = (
            GENERATE.format("/var/run/cdi/nvidia.yaml") if kind == NVIDIA else "Generate one with the vendor's tool"
        )
        return Verdict(False, f"there is no CDI spec for {kind}", remedy)

    def _read_folder(self, folder: str) -> dict[str, Verdict]:
        devices: dict[str, Verdict] = {}
        owners: dict[str, str] = {}
        if self._host.has(folder) and not os.access(self._host.path(folder), os.R_OK | os.X_OK):
            self._note_unread(f"cannot list {folder}")
        for file in (f"{folder}/{name}" for name in self._host.names(folder)):
            if not file.endswith((".yaml", ".json")):
                if file.lower().endswith((".yaml", ".yml", ".json")):
                    remedy = "End its name in .yaml or .json, in lower case"
                    self.findings.append(Finding("cdi", "warning", f"runtimes do not read {file}", remedy))
                continue
            try:
                defined = self._read_spec(file)
            except documents.Malformed as error:
                self.findings.append(Finding("cdi", "failure", str(error), "Mend the file, or generate it again"))
                continue
            except documents.Unusable as error:
                self._note_unread(str(error))
                continue
            if twice := sorted(defined.keys() & owners.keys()):
                reason = f"{owners[twice[0]]} and {file} both define {twice[0]}, which cancels it"
                conflict = Verdict(False, reason, "Delete one of the two files")
                defined |= dict.fromkeys(twice, conflict)
                self.findings.append(conflict.finding("cdi"))
            devices |= defined
            owners |= dict.fromkeys(defined, file)
        return devices

    def _note_unread(self, message: str) -> None:
        self._has_unread = True
        self.findings.append(Finding("cdi", "unknown", message, "Check the file, and run this as root"))

    def _read_spec(self, file: str) -> dict[str, Verdict]:
        spec = documents.read(self._host.path(file))
        if not re.fullmatch(r"v?[0-9]+\.[0-9]+\.[0-9]+", spec.get("cdiVersion").required().text()):
            raise spec.get("cdiVersion").malformed("must be a version, such as 0.5.0")
        if not re.fullmatch(KIND, kind := spec.get("kind").required().text()):
            raise spec.get("kind").malformed(f"must be VENDOR/CLASS, such as {NVIDIA}")
        remedy = f"{GENERATE.format(file)}, or delete it" if kind == NVIDIA else "Generate it again"
        common = list(self._outdated(spec.get("containerEdits")))
        devices: dict[str, Verdict] = {}
        for device in spec.get("devices").required().entries():
            name, edits = device.get("name").required(), device.get("containerEdits").required()
            if not re.fullmatch(r"[\w.:-]+", name.text(), re.ASCII):
                raise name.malformed("may have only ASCII letters, digits and _ . : -")
            if (full := f"{kind}={name.text()}") in devices:
                raise name.malformed("is the name of an earlier device too")
            faults = [*common, *self._outdated(edits), *(self._moved(name.text(), edits) if kind == NVIDIA else ())]
            stale = (Verdict(False, f"{file} is stale: {fault}", remedy) for fault in faults)
            devices[full] = all_of(*stale, Verdict(True, f"{file} defines {full}"))
        fits = Verdict(True, f"{file} fits this host, with {counted(len(devices), 'name')} of {kind}")
        in_use = [verdict for name, verdict in devices.items() if name not in self._devices]
        if in_use:
            self.findings.append(all_of(*in_use, fits).finding("cdi"))
        else:
            self.findings.append(Finding("cdi", "info", f"{file} is not used: a later folder has all of its names"))
        return devices

    def _outdated(self, edits: documents.Value) -> Iterator[str]:
        loaded = driver.loaded_version(self._host)
        mounts = [mount.get("hostPath").required().text() for mount in edits.get("mounts").entries()]
        for path in mounts:  # Other libraries, such as those for EGL, have versions of their own.
            found = re.search(rf"/lib(?:cuda|nvidia-ml)\.so\.({driver.VERSION})$", path)
            if found and loaded and found[1] != loaded:
                yield f"it is for driver {found[1]}, and {loaded} is loaded"
        hooks = [hook.get("path").required().text() for hook in edits.get("hooks").entries()]
        yield from (f"{path} is gone" for path in (*mounts, *_nodes(edits), *hooks) if not self._host.has(path))

    def _moved(self, name: str, edits: documents.Value) -> Iterator[str]:
        """A rebind can give a card another minor number, and the nodes of the old ones stay."""
        cards, nodes = self._gpus.indexed, {f"/dev/{os.path.basename(node)}" for node in _nodes(edits)}
        if name.startswith("GPU-") and all(card.uuid not in (name, None) for card in cards):
            yield f"{name} is not bound to the driver"
        for card in cards:
            if name in ("all", card.uuid) and card.node and card.node not in nodes:
                yield f"{name} lacks {card.node}, the node of {card.bus_id}"
        if all(card.node for card in cards):
            spare = sorted(nodes - {card.node for card in cards})
            yield from (f"no GPU has {node}" for node in spare if re.fullmatch("/dev/nvidia[0-9]+", node))


def _nodes(edits: documents.Value) -> list[str]:
    return [
        node.get("hostPath").text() or node.get("path").required().text() for node in edits.get("deviceNodes").entries()
    ]

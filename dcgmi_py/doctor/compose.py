"""Whether the GPU requests of a Compose file can be met here."""

import re
from collections.abc import Iterator
from pathlib import Path

from dcgmi_py.doctor import cdi, documents, variables
from dcgmi_py.doctor.documents import Value
from dcgmi_py.doctor.findings import Finding, Verdict, all_of
from dcgmi_py.doctor.gpus import Gpus
from dcgmi_py.doctor.runtime import Runtimes
from dcgmi_py.output import counted

CAPABILITIES = {"gpu", "nvidia", "compute", "compat32", "graphics", "utility", "video", "display"}
VISIBLE = "NVIDIA_VISIBLE_DEVICES"
FLATTEN = "Check the output of `docker compose config` instead"


class Compose:
    def __init__(self, file: Path, gpus: Gpus, runtimes: Runtimes) -> None:
        self._gpus, self._runtimes = gpus, runtimes
        self._document, self._variables = documents.read(file), variables.load(file.parent / ".env")

    def findings(self) -> list[Finding]:
        findings, services = [], self._document.get("services")
        if include := self._document.get("include"):
            findings.append(Finding("compose", "unknown", f"{include.place}: `include` is not followed", FLATTEN))
        else:
            services.required()
        active = {name.strip() for name in self._variables.get("COMPOSE_PROFILES", "").split(",")}
        for name, service in services.members().items():
            profiles = set(self._texts(service.get("profiles")))
            is_off = bool(profiles) and not active & {*profiles, "*"}
            for value, verdict in self._requests(service):
                finding = verdict.finding("compose", f"{value.place}: {name}{' (its profile is off)' * is_off}: ")
                findings.append(finding._replace(status="info") if is_off else finding)
        return findings or [Finding("compose", "info", f"no service in {services.file} asks for a GPU")]

    def _requests(self, service: Value) -> Iterator[tuple[Value, Verdict]]:
        reserved, gpus = service.get("deploy", "resources", "reservations"), service.get("gpus")
        if extends := service.get("extends"):
            yield extends, Verdict(None, "`extends` is not followed", FLATTEN)
        if generic := reserved.get("generic_resources"):
            yield generic, Verdict(None, "Swarm hands out generic resources", "See `docker node inspect`")
        for request in reserved.get("devices").entries():
            capabilities = set(self._texts(request.get("capabilities").required()))
            if capabilities & CAPABILITIES or self._text(request.get("driver")) in ("nvidia", "cdi"):
                yield request, self._reservation(request, capabilities)
        if not gpus.has_shape("scalar"):
            for request in gpus.entries():
                yield request, self._reservation(request, set(self._texts(request.get("capabilities"))))
        elif self._text(gpus) == "all":
            yield gpus, all_of(self._runtimes.by_hook(), self._gpus.schedulable("NVIDIA"))
        else:
            raise gpus.malformed("must be `all` or a list")
        for device in service.get("devices").entries():
            source = self._text(device.get("source").required() if device.has_shape("mapping") else device)
            if re.fullmatch(f"{cdi.KIND}=.+", source):
                yield device, self._by_cdi(source)
            elif re.match("/dev/(nvidia|kfd|dri)", source):
                yield device, self._by_node(source.partition(":")[0])
        runtime, visible = service.get("runtime"), self._visible(service.get("environment"))
        name = self._text(runtime) or (self._runtimes.default if visible else "")
        if name.startswith("nvidia"):
            # Without the variable, the image decides, and CUDA's images ask for all.
            ids = ("all" if visible is None else visible).split(",")
            yield runtime, all_of(self._runtimes.by_name(name), *(self._by_id(name.strip()) for name in ids))

    def _reservation(self, request: Value, capabilities: set[str]) -> Verdict:
        driver, count = self._text(request.get("driver")), self._text(request.get("count")).lower()
        ids = [name.strip() for text in self._texts(request.get("device_ids")) for name in text.split(",")]
        if request.get("count") and not re.fullmatch("all|-1|[0-9]{1,9}", count):
            raise request.get("count").malformed(f"must be a whole number or `all`, and is {count!r}")
        if count and ids:
            raise request.malformed("may have `count` or `device_ids`, but not both")
        if driver == "cdi":
            return all_of(*map(self._by_cdi, self._texts(request.get("device_ids").required())))
        if driver != "nvidia" and (driver or self._gpus.vendor == "AMD"):
            return Verdict(None, "only NVIDIA's device driver is checked", "List /dev/kfd and /dev/dri under `devices`")
        if strange := capabilities - CAPABILITIES:
            remedy = f"Use some of {', '.join(sorted(CAPABILITIES))}"
            return Verdict(False, f"Docker's nvidia driver has no capability {min(strange)!r}", remedy)
        wanted = self._by_count(int(count)) if count.isdigit() else all_of(*map(self._by_id, ids or ["all"]))
        return all_of(self._runtimes.by_hook(), wanted)

    def _by_count(self, count: int) -> Verdict:
        cards, asked = self._gpus.indexed, f"it asks for {counted(count, 'GPU')}"
        if count > len(cards):
            fewer = Verdict(False, f"{asked}, and the driver has {len(cards)}", "Lower `count`, or use `count: all`")
            return all_of(self._gpus.schedulable("NVIDIA"), fewer)
        # Docker takes the first ones, whatever state they are in.
        return all_of(*map(self._gpus.usable, cards[:count]), Verdict(True, f"{asked}, of {len(cards)}"))

    def _by_id(self, name: str) -> Verdict:
        cards = self._gpus.indexed
        if name in ("", "none", "void"):
            return Verdict(True, "it asks for no GPU")
        if name == "all" or not cards:
            return self._gpus.schedulable("NVIDIA")
        if re.fullmatch(f"{cdi.KIND}=.+", name):
            return self._runtimes.specs.resolve(name)
        if re.fullmatch("MIG-.*|[0-9]+:[0-9]+", name):
            return Verdict(None, f"only the driver knows the MIG instance {name}", "See `dcgmi_py discovery -c`")
        for index, card in enumerate(cards):
            if name == str(index) or (name.startswith("GPU-") and (card.uuid or "").startswith(name)):
                return all_of(self._gpus.usable(card), Verdict(True, f"GPU {name} is {card.bus_id}"))
        if name.startswith("GPU-") and not all(card.uuid for card in cards):
            return Verdict(None, f"{name} may be a GPU whose UUID the driver does not show", "See `nvidia-smi -L`")
        return Verdict(
            False, f"there is no GPU {name}", f"Use an index below {len(cards)}, or a UUID from `nvidia-smi -L`"
        )

    def _by_cdi(self, name: str) -> Verdict:
        ready = [self._gpus.schedulable("NVIDIA")] if name.startswith(f"{cdi.NVIDIA}=") else []
        return all_of(self._runtimes.by_cdi(), *ready, self._runtimes.specs.resolve(name))

    def _by_node(self, node: str) -> Verdict:
        if not self._gpus.host.has(node):
            return Verdict(False, f"{node} is missing", "Load the card's driver, or take the node out of the file")
        ready = [self._gpus.usable(card) for card in self._gpus.cards if card.node == node]
        return all_of(self._runtimes.by_device(), *ready, Verdict(True, f"{node} exists"))

    def _visible(self, environment: Value) -> str | None:
        if environment.has_shape("mapping"):
            if (value := environment.members().get(VISIBLE)) is not None:
                return self._text(value) if value else self._variables.get(VISIBLE)
            return None
        for entry in reversed(environment.entries()):
            if entry.text().partition("=")[0] == VISIBLE:
                return self._text(entry).partition("=")[2] if "=" in entry.text() else self._variables.get(VISIBLE)
        return None

    def _texts(self, value: Value) -> list[str]:
        return list(map(self._text, value.entries()))

    def _text(self, value: Value) -> str:
        try:
            return variables.expand(value.text(), self._variables)
        except ValueError as error:
            raise value.malformed(str(error)) from None

"""A Compose project's services, put together from its files as Compose does: overrides, `include` and `extends`."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from dcgmi_py.doctor import documents, variables
from dcgmi_py.doctor.compose_service import ComposeService, is_replaced
from dcgmi_py.doctor.findings import DoctorFinding
from dcgmi_py.yaml_file import UnusableFile, Value

# Of each list, Compose takes the first that exists.
FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
OVERRIDES = (
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
)
REMOTE = r"[a-z]+://|[\w.-]+@[\w.-]+:|github\.com/"
MAX_FILES = 500
MAX_DEPTH = 50

Services = dict[str, ComposeService]
Variables = Mapping[str, str]


class Project:
    """Raises UnusableFile."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """`paths` are as Compose's -f, or one folder in which Compose would be started."""
        self.findings: list[DoctorFinding] = []
        self._files_read = 0
        self._bases: dict[tuple[Path, int], tuple[Variables, Value]] = {}
        is_folder = len(paths) == 1 and paths[0].is_dir()
        files = _files_in(paths[0]) if is_folder else paths
        folder = files[0].parent
        environment = variables.load(paths[0] / ".env") if is_folder else None
        self.variables = variables.load(folder / ".env", environment)
        self.services = self._load(files, folder, self.variables, ())
        if not self.services and not self.findings:
            raise UnusableFile(f"{files[0]}:1:1: services is missing or empty")
        if not is_folder and len(files) == 1 and files[0].name in FILES:
            for override in _first_of(folder, OVERRIDES):
                message = f"{override} was not read, and `docker compose` without -f reads it"
                self.findings.append(
                    DoctorFinding("compose", "warning", message, f"Check it too, with --compose {folder}")
                )

    def _load(self, files: Sequence[Path], folder: Path, known: Variables, includers: tuple[str, ...]) -> Services:
        services: Services = {}
        for file in files:
            for document in self._read(file, known):
                added = self._include(document, folder, known, (*includers, os.path.realpath(file)))
                written = document.get("services")
                for name, value in written.members().items():
                    if value:
                        added[name] = (
                            added.get(name, ComposeService()).without_replaced(value).merged(ComposeService.of(value))
                        )
                services = _without_replaced(services, written)
                for name in added:
                    extended = self._extend(name, written, added, folder, known, ())
                    services[name] = services.get(name, ComposeService()).merged(extended).in_long_form()
        return services

    def _include(self, document: Value, folder: Path, known: Variables, includers: tuple[str, ...]) -> Services:
        services: Services = {}
        for entry in document.get("include").entries():
            is_long_form = entry.has_shape("mapping")
            paths = _one_or_more(entry.get("path").required() if is_long_form else entry)
            if self._is_remote(paths):
                continue
            files = [_file(folder, path) for path in paths]
            for path, file in zip(paths, files, strict=True):
                _require_no_cycle(path, os.path.realpath(file), includers)
            directory = entry.get("project_directory").text() if is_long_form else ""
            its_folder = folder / directory if directory else files[0].parent
            env_paths = _one_or_more(entry.get("env_file")) if is_long_form else []
            env_files = [_file(folder, path) for path in env_paths]
            from_files: Variables = {}
            for file in env_files or [its_folder / ".env"]:
                from_files = variables.load(file, known, from_files)
            # Of two that have the same service, the first wins.
            for name, service in self._load(files, its_folder, from_files, includers).items():
                services[name] = service.merged(services.get(name, ComposeService()))
        return services

    def _extend(
        self, name: str, written: Value, services: Services, folder: Path, known: Variables, chain: tuple[str, ...]
    ) -> ComposeService:
        """`written` is the `services` of the file, and `services` has those that it includes too."""
        value = written.get(name)
        service = services[name] if name in services else ComposeService.of(value).in_long_form()
        extends = value.get("extends")
        if not extends:
            return service
        link = f"{name} in {os.path.realpath(written.file.name)}"
        _require_no_cycle(extends, link, chain)
        is_long_form = extends.has_shape("mapping")
        base = extends.get("service").required() if is_long_form else extends
        if is_long_form and extends.get("file"):
            if self._is_remote([extends.get("file")]):
                return service
            file = _file(folder, extends.get("file"))
            written = self._base_services(file, known)
            services = {}
            folder = file.parent
        if base.text() not in services and base.text() not in written.members():
            raise base.malformed(f"names the service {base.text()!r}, which {written.file.name} does not have")
        inherited = self._extend(base.text(), written, services, folder, known, (*chain, link))
        return inherited.without_replaced(value).merged(service)

    def _base_services(self, file: Path, known: Variables) -> Value:
        """Many services may extend one file, which is read once. Its own `include` does not count."""
        key = (file, id(known))  # `known` is kept beside the result, so that no other object gets its id.
        if key not in self._bases:
            self._bases[key] = (known, self._read(file, known)[-1].get("services"))
        return self._bases[key][1]

    def _read(self, file: Path, known: Variables) -> list[Value]:
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise UnusableFile(f"{file}: the project is over the limit of {MAX_FILES} files")
        expand = partial(variables.expand, variables=known)
        return [document._replace(expand=expand) for document in documents.read_all(file)]

    def _is_remote(self, paths: list[Value]) -> bool:
        remote = [path for path in paths if re.match(REMOTE, path.text())]
        for path in remote:
            remedy = "Check the output of `docker compose config` instead"
            self.findings.append(
                DoctorFinding("compose", "unknown", f"{path.place}: a remote file is not fetched", remedy)
            )
        return bool(remote)


def _without_replaced(services: Services, written: Value) -> Services:
    if is_replaced(written):
        return {}
    later = written.members()
    return {
        name: service.without_replaced(later[name]) if name in later else service
        for name, service in services.items()
        if not (name in later and is_replaced(later[name]))
    }


def _files_in(folder: Path) -> list[Path]:
    known = variables.load(folder / ".env")
    if listed := known.get("COMPOSE_FILE"):
        return [folder / name for name in listed.split(known.get("COMPOSE_PATH_SEPARATOR") or ":")]
    files = _first_of(folder, FILES)
    if not files:
        raise UnusableFile(f"{folder} has none of {', '.join(FILES)}")
    return files + _first_of(folder, OVERRIDES)


def _first_of(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if os.path.exists(folder / name)][:1]


def _one_or_more(value: Value) -> list[Value]:
    return [value] if value.has_shape("scalar") else value.entries()


def _file(folder: Path, path: Value) -> Path:
    file = Path(os.path.normpath(folder / path.required().text()))
    if not os.path.exists(file) or os.path.isdir(file):
        raise path.malformed(f"names {file}, and there is no such file")
    return file


def _require_no_cycle(value: Value, link: str, chain: tuple[str, ...]) -> None:
    if link in chain:
        raise value.malformed(f"closes a cycle: {', then '.join((*chain[chain.index(link) :], link))}")
    if len(chain) >= MAX_DEPTH:
        raise value.malformed(f"is over the limit of {MAX_DEPTH} levels")

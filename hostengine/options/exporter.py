"""From dcgm-exporter's flags, its variables, --config and its own YAML file, in that order, to the settings."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from dcgmi_py import __version__
from hostengine.core import limits
from hostengine.export import ExportError
from hostengine.export.settings import ExportSettings, Kubernetes
from hostengine.options import config_file, values
from hostengine.options.config_file import ConfigFile
from hostengine.options.file_flags import FileFlag
from hostengine.options.flags import FLAGS, METRICS_PORT, UNUSED, Flag, metrics_address

__all__ = ["FLAGS", "METRICS_PORT", "Flag", "add_flags", "fill_in_absent_flags", "settings"]

MILLISECONDS = {  # The lowest and the highest of each.
    "collect_interval": (round(limits.MIN_INTERVAL_S * 1000), limits.MAX_INTERVAL_S * 1000),
    "xid_count_window_size": (1000, 86_400_000),
    "clock_events_count_window_size": (1000, 86_400_000),
}
NEED_KUBERNETES = (
    "pod_resources_kubelet_socket",
    "nvidia_resource_names",
    "kubernetes_virtual_gpus",
    "kubernetes_enable_dra",
    "kubernetes_enable_pod_uid",
    "kubernetes_enable_pod_labels",
    "kubernetes_pod_label_allowlist_regex",
)

_METAVARS: dict[object, str] = {values.boolean: "true|false", values.path: "PATH", metrics_address: "HOST:PORT"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in dcgm-exporter, whose environment variables work too").add_argument
    add("-help", "--h", action="help", help=argparse.SUPPRESS)
    add("-v", "--v", "-version", action="version", version=f"hostengine {__version__}", help=argparse.SUPPRESS)
    for flag in (*FLAGS, *UNUSED):
        options: dict[str, Any] = {"dest": flag.key, "type": flag.type, "default": argparse.SUPPRESS}
        if flag.type is values.boolean:
            options |= {"nargs": "?", "const": "true"}
        elif flag.type in (values.names, values.patterns):
            options["action"] = "extend"
        names = flag.names.split()
        add(*names, help=flag.help, metavar=_METAVARS.get(flag.type, "VALUE"), **options)
        # Go takes any flag with one dash or with two.
        other_spellings = [name[1:] if name.startswith("--") else f"-{name}" for name in names]
        add(*other_spellings, help=argparse.SUPPRESS, **options)


def fill_in_absent_flags(
    parser: argparse.ArgumentParser, given: argparse.Namespace, in_config: Mapping[str, FileFlag]
) -> set[str]:
    """Give each flag that is absent its value from elsewhere, or else its default. Returns those from --config."""
    flags = (*FLAGS, *UNUSED)
    origins = {flag.key: _spellings(flag) for flag in flags if flag.key in given}

    def take(flag: Flag, text: str, origin: str) -> None:
        if text and flag.key not in given:
            origins[flag.key] = f"{origin} ({flag.long_name})"
            try:
                setattr(given, flag.key, flag.type(text))
            except argparse.ArgumentTypeError as error:
                parser.error(f"{origin}, which stands for {flag.long_name}: {error}")

    for flag in flags:
        variable = flag.variable.replace("…", "DCGM_EXPORTER_")
        take(flag, os.environ.get(variable, "").strip(), f"${variable}")
    from_config = {flag.key for flag in flags if flag.key in in_config and flag.key not in given}
    for key in from_config:
        setattr(given, key, in_config[key].value)
        origins[key] = f"{in_config[key].place}: flags.{in_config[key].key}"
    file = _config_file(parser, given, origins)
    for flag in flags:
        if flag.key in file.settings:
            take(flag, *file.settings[flag.key])
        if flag.key not in given:
            setattr(given, flag.key, flag.default)
    given.inline_counters = file.counters
    if given.enable_dcgm_log and given.dcgm_log_level in ("DEBUG", "VERB"):
        given.debug = True
    given.notices = [*file.notices, *_without_effect(given, origins), *_bring_into_range(given, origins)]
    return from_config


def _spellings(flag: Flag) -> str:
    return "/".join(flag.names.split())


def _config_file(parser: argparse.ArgumentParser, given: argparse.Namespace, origins: dict[str, str]) -> ConfigFile:
    path = getattr(given, "config_file", None)
    try:
        return config_file.load(path) if path else ConfigFile({}, None, [])
    except ExportError as error:
        parser.error(f"{origins['config_file']}: {error}")


def _without_effect(given: argparse.Namespace, origins: dict[str, str]) -> list[str]:
    reasons = {flag.key: flag.why_unused for flag in UNUSED}
    if not given.kubernetes:
        reasons |= dict.fromkeys(NEED_KUBERNETES, "it needs -k")
    if not given.debug:
        reasons |= dict.fromkeys(("enable_dcgm_log", "dcgm_log_level"), "there is one log, and --debug puts more in it")
    asked_for = [key for key in reasons if key in origins and getattr(given, key)]
    return [f"{origins[key]} has no effect: {reasons[key]}" for key in asked_for]


def _bring_into_range(given: argparse.Namespace, origins: dict[str, str]) -> list[str]:
    """dcgm-exporter takes any number, so none is refused."""
    notices = []
    for key, (lowest, highest) in MILLISECONDS.items():
        asked = getattr(given, key)
        taken = min(max(asked, lowest), highest)
        if taken != asked:
            setattr(given, key, taken)
            bound = "shortest" if taken == lowest else "longest"
            notices.append(f"{origins[key]} is taken as {taken} ms, the {bound} that it can be, and not {asked} ms")
    return notices


def settings(given: argparse.Namespace) -> ExportSettings:
    spellings = ("Hostname", "hostname") if given.hostname_label == "both" else (given.hostname_label,)
    kubernetes = Kubernetes(
        socket=given.pod_resources_kubelet_socket.removeprefix("unix://"),
        resources=tuple(given.nvidia_resource_names),
        virtual_gpus=given.kubernetes_virtual_gpus,
        pod_labels=given.kubernetes_enable_pod_labels,
        pod_uid=given.kubernetes_enable_pod_uid,
        label_patterns=tuple(given.kubernetes_pod_label_allowlist_regex),
        dra=given.kubernetes_enable_dra,
    )
    return ExportSettings(
        interval_s=given.collect_interval / 1000,
        counters=given.collectors,
        inline_counters=None if given.collectors else given.inline_counters,
        config_map=given.configmap_data,
        devices=given.devices,
        hostname_labels=() if given.no_hostname else spellings,
        has_old_labels=given.use_old_namespace,
        has_dashed_model=given.replace_blanks_in_model_name,
        xid_window_s=given.xid_count_window_size / 1000,
        clock_window_s=given.clock_events_count_window_size / 1000,
        web_config=given.web_config_file,
        uses_systemd_socket=given.web_systemd_socket,
        kubernetes=kubernetes if given.kubernetes else None,
        job_folder=given.hpc_job_mapping_dir,
        job_numbering=given.hpc_job_mapping_numbering,
        notices=tuple(given.notices),
    )

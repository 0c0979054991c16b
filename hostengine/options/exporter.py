"""dcgm-exporter's flags, and the environment variables that stand for them."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hostengine.core import limits
from hostengine.export.settings import Devices, Kubernetes, Settings
from hostengine.options import values
from hostengine.options.values import boolean, one_of, whole_number

METRICS_PORT = 9400
KUBELET_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"


class Flag(NamedTuple):
    names: str
    variable: str  # … stands for DCGM_EXPORTER_.
    type: Callable[[str], Any]
    default: Any
    help: str

    @property
    def key(self) -> str:
        return next(name for name in self.names.split() if name.startswith("--"))[2:].replace("-", "_")


def _unsupported(reason: str, *harmless: str) -> Callable[[str], None]:
    """Charts and unit files spell out defaults, and those ask for nothing."""

    def refuse(text: str) -> None:
        if text.lower() not in ("", *harmless):
            raise argparse.ArgumentTypeError(f"not supported: {reason}")

    return refuse


_interval = whole_number(round(limits.MIN_INTERVAL_S * 1000), limits.MAX_INTERVAL_S * 1000)
_window = whole_number(1000, 86_400_000)
_address = partial(values.address, port=METRICS_PORT)
_OFF, _HIDDEN = ("0", "f", "false"), argparse.SUPPRESS
_no_dumps = _unsupported("nothing is dumped: see `dcgmi_py events`", *_OFF)

FLAGS = (
    Flag("--metrics-listen -a --address", "…LISTEN", _address, None, f"where to serve (default :{METRICS_PORT})"),
    Flag("-f --collectors", "…COLLECTORS", values.path, None, "the counters file (default: the built-in one)"),
    Flag("-c --collect-interval", "…INTERVAL", _interval, 1000, "milliseconds between samples (default 1000)"),
    Flag("-d --devices", "…DEVICES_STR", values.devices, Devices(), "f, g[:IDS] for GPUs or i[:IDS] for instances"),
    Flag("-n --no-hostname", "…NO_HOSTNAME", boolean, False, "leave out the host's label"),
    Flag("--hostname-label", "", one_of("both", "Hostname", "hostname"), "both", "both, Hostname or hostname"),
    Flag("-o --use-old-namespace", "…USE_OLD_NAMESPACE", boolean, False, "the label names of dcgm-exporter 1.x"),
    Flag("--replace-blanks-in-model-name --rbmn", "…REPLACE_BLANKS_IN_MODEL_NAME", boolean, False,
         "write dashes for the spaces in modelName"),
    Flag("-x --xid-count-window-size", "…XID_COUNT_WINDOW_SIZE", _window, 300_000,
         "the milliseconds over which DCGM_EXP_XID_ERRORS_COUNT counts"),
    Flag("--clock-events-count-window-size", "…CLOCK_EVENTS_COUNT_WINDOW_SIZE", _window, 300_000,
         "the milliseconds over which DCGM_EXP_CLOCK_EVENTS_COUNT counts"),
    Flag("--web-config-file", "…WEB_CONFIG_FILE", values.path, None, "TLS and basic auth for the metrics port"),
    Flag("--hpc-job-mapping-dir", "DCGM_HPC_JOB_MAPPING_DIR", values.path, None, "files that name each GPU's jobs"),
    Flag("--hpc-job-mapping-numbering", "", one_of("id", "index", "minor"), None,
         "what a number in a job file's name is: id, index or minor"),
    Flag("-k --kubernetes", "…KUBERNETES", boolean, False, "label each GPU with its pod"),
    Flag("--pod-resources-kubelet-socket", "DCGM_POD_RESOURCES_KUBELET_SOCKET", str, KUBELET_SOCKET,
         "where the kubelet tells which pod has which GPU"),
    Flag("--nvidia-resource-names", "NVIDIA_RESOURCE_NAMES", values.names, (), "further resources that are GPUs"),
    Flag("--kubernetes-virtual-gpus", "KUBERNETES_VIRTUAL_GPUS", boolean, False,
         "a series for each pod that shares a GPU"),
    Flag("--kubernetes-enable-pod-uid", "…KUBERNETES_ENABLE_POD_UID", boolean, False, "add the label pod_uid"),
    Flag("--kubernetes-enable-pod-labels", "…KUBERNETES_ENABLE_POD_LABELS", boolean, False, "add the pod's labels"),
    Flag("--kubernetes-pod-label-allowlist-regex", "…KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", values.patterns, (),
         "only the pod labels that match one of these"),
    Flag("--debug", "…DEBUG", boolean, False, "log more"),
    Flag("--log-format", "…LOG_FORMAT", one_of("text", "json"), "text", "text or json"),
    # What these ask for is always so.
    Flag("--kubernetes-gpu-id-type", "…KUBERNETES_GPU_ID_TYPE", one_of("uid", "device-name"), None, _HIDDEN),
    Flag("--enable-gpu-bind-unbind-watch", "…ENABLE_GPU_BIND_UNBIND_WATCH", boolean, None, _HIDDEN),
    Flag("--gpu-bind-unbind-poll-interval", "…GPU_BIND_UNBIND_POLL_INTERVAL", str, None, _HIDDEN),
    Flag("--disable-startup-validate", "DISABLE_STARTUP_VALIDATE", boolean, None, _HIDDEN),
)  # fmt: skip

# With the variable, and what refuses it.
UNSUPPORTED = (
    ("-r --remote-hostengine-info", "DCGM_REMOTE_HOSTENGINE_INFO", _unsupported("run this one on the node")),
    ("-m --configmap-data", "…CONFIGMAP_DATA", _unsupported("mount the ConfigMap, and give its file to -f", "none")),
    ("-s --switch-devices", "…OTHER_DEVICES_STR", _unsupported("NVSwitches are not monitored", "f")),
    ("-p --cpu-devices", "…CPU_DEVICES_STR", _unsupported("CPUs are not monitored", "f")),
    ("--kubernetes-enable-dra", "KUBERNETES_ENABLE_DRA", _unsupported("DRA claims are not followed", *_OFF)),
    ("--web-systemd-socket", "…SYSTEMD_SOCKET", _unsupported("give the address to -a", *_OFF)),
    ("--fake-gpus", "…USE_FAKE_GPUS", _unsupported("use --simulate", *_OFF)),
    ("--enable-pprof", "…ENABLE_PPROF", _unsupported("this is not a Go program", *_OFF)),
    ("--enable-dcgm-log", "…ENABLE_DCGM_LOG", _unsupported("there is one log: use --debug", *_OFF)),
    ("--dcgm-log-level", "…DCGM_LOG_LEVEL", _unsupported("there is one log: use --debug", "none")),
    ("--dump-enabled", "…DUMP_ENABLED", _no_dumps),
    ("--dump-directory", "", _no_dumps),  # The variables of these three do nothing without the one above.
    ("--dump-retention", "", _no_dumps),
    ("--dump-compression", "", _no_dumps),
)  # fmt: skip

_ALL = (*FLAGS, *(Flag(*refused, None, _HIDDEN) for refused in UNSUPPORTED))
_METAVARS: dict[object, str] = {boolean: "true|false", values.path: "PATH", _address: "HOST:PORT"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in dcgm-exporter, whose environment variables work too")
    for flag in _ALL:
        options: dict[str, Any] = {"type": flag.type, "help": flag.help, "metavar": _METAVARS.get(flag.type, "VALUE")}
        if flag.type is boolean or flag not in FLAGS:
            options |= {"nargs": "?", "const": "true"}
        elif flag.type in (values.names, values.patterns):
            options["action"] = "extend"
        group.add_argument(*flag.names.split(), dest=flag.key, default=argparse.SUPPRESS, **options)


def complete(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    """Give each flag that is absent the value of its variable, or else its default."""
    for flag in (flag for flag in _ALL if flag.key not in given):
        variable = flag.variable.replace("…", "DCGM_EXPORTER_")
        try:
            text = os.environ.get(variable, "").strip()
            setattr(given, flag.key, flag.type(text) if text else flag.default)
        except argparse.ArgumentTypeError as error:
            parser.error(f"${variable}, which stands for {flag.names.split()[-1]}: {error}")


def settings(given: argparse.Namespace) -> Settings:
    spellings = ("Hostname", "hostname") if given.hostname_label == "both" else (given.hostname_label,)
    kubernetes = Kubernetes(
        socket=given.pod_resources_kubelet_socket.removeprefix("unix://"),
        resources=tuple(given.nvidia_resource_names),
        virtual_gpus=given.kubernetes_virtual_gpus,
        pod_labels=given.kubernetes_enable_pod_labels,
        pod_uid=given.kubernetes_enable_pod_uid,
        label_patterns=tuple(given.kubernetes_pod_label_allowlist_regex),
    )
    return Settings(
        interval_s=given.collect_interval / 1000,
        counters=given.collectors,
        devices=given.devices,
        hostname_labels=() if given.no_hostname else spellings,
        has_old_labels=given.use_old_namespace,
        has_dashed_model=given.replace_blanks_in_model_name,
        xid_window_s=given.xid_count_window_size / 1000,
        clock_window_s=given.clock_events_count_window_size / 1000,
        web_config=given.web_config_file,
        kubernetes=kubernetes if given.kubernetes else None,
        job_folder=given.hpc_job_mapping_dir,
        job_numbering=given.hpc_job_mapping_numbering,
    )

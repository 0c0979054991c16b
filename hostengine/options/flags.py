"""dcgm-exporter's flags, and the environment variables that stand for them."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hostengine.export.settings import Devices
from hostengine.options import values
from hostengine.options.remote import this_node
from hostengine.options.values import boolean, integer, one_of

METRICS_PORT = 9400
KUBELET_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
DCGM_LOG_LEVELS = ("NONE", "FATAL", "ERROR", "WARN", "INFO", "DEBUG", "VERB")


class Flag(NamedTuple):
    names: str
    variable: str  # … stands for DCGM_EXPORTER_.
    type: Callable[[str], Any]
    default: Any
    help: str
    why_unused: str = ""

    @property
    def long_name(self) -> str:
        return next(name for name in self.names.split() if name.startswith("--"))

    @property
    def key(self) -> str:
        return self.long_name[2:].replace("-", "_")


def _unused(names: str, variable: str, type: Callable[[str], Any], reason: str) -> Flag:
    """It is taken, and named in the log as having no effect."""
    return Flag(names, variable, type, None, argparse.SUPPRESS, reason)


metrics_address = partial(values.address, port=METRICS_PORT)

FLAGS = (
    Flag("--metrics-listen -a --address", "…LISTEN", metrics_address, None,
         f"where to serve (default :{METRICS_PORT})"),
    Flag("-f --collectors", "…COLLECTORS", values.path, None, "the counters file (default: the built-in one)"),
    Flag("-m --configmap-data", "…CONFIGMAP_DATA", values.config_map, None,
         "NAMESPACE:NAME of a ConfigMap whose key `metrics` replaces the counters file"),
    Flag("--config-file", "…CONFIG_FILE", values.path, None, "dcgm-exporter's YAML file of settings"),
    Flag("-c --collect-interval", "…INTERVAL", integer, 1000, "milliseconds between samples (default 1000)"),
    Flag("-d --devices", "…DEVICES_STR", values.devices, Devices(),
         "f, or g[:IDS] for GPUs, i[:IDS] for instances, or both with +"),
    Flag("-n --no-hostname", "…NO_HOSTNAME", boolean, False, "leave out the host's label"),
    Flag("--hostname-label", "", one_of("both", "Hostname", "hostname"), "both", "both, Hostname or hostname"),
    Flag("-o --use-old-namespace", "…USE_OLD_NAMESPACE", boolean, False, "the label names of dcgm-exporter 1.x"),
    Flag("--replace-blanks-in-model-name --rbmn", "…REPLACE_BLANKS_IN_MODEL_NAME", boolean, False,
         "write dashes for the spaces in modelName"),
    Flag("-x --xid-count-window-size", "…XID_COUNT_WINDOW_SIZE", integer, 300_000,
         "the milliseconds over which DCGM_EXP_XID_ERRORS_COUNT counts"),
    Flag("--clock-events-count-window-size", "…CLOCK_EVENTS_COUNT_WINDOW_SIZE", integer, 300_000,
         "the milliseconds over which DCGM_EXP_CLOCK_EVENTS_COUNT counts"),
    Flag("--web-config-file", "…WEB_CONFIG_FILE", values.path, None, "TLS and basic auth for the metrics port"),
    Flag("--web-systemd-socket", "…SYSTEMD_SOCKET", boolean, False, "serve the metrics on a socket from systemd"),
    Flag("--hpc-job-mapping-dir", "DCGM_HPC_JOB_MAPPING_DIR", values.path, None, "files that name each GPU's jobs"),
    Flag("--hpc-job-mapping-numbering", "", one_of("id", "index", "minor"), None,
         "what a number in a job file's name is: id, index or minor"),
    Flag("-k --kubernetes", "…KUBERNETES", boolean, False, "label each GPU with its pod"),
    Flag("--pod-resources-kubelet-socket", "DCGM_POD_RESOURCES_KUBELET_SOCKET", str, KUBELET_SOCKET,
         "where the kubelet tells which pod has which GPU"),
    Flag("--nvidia-resource-names", "NVIDIA_RESOURCE_NAMES", values.names, (), "further resources that are GPUs"),
    Flag("--kubernetes-virtual-gpus", "KUBERNETES_VIRTUAL_GPUS", boolean, False,
         "a series for each pod that shares a GPU"),
    Flag("--kubernetes-enable-dra", "KUBERNETES_ENABLE_DRA", boolean, False,
         "also name the pods that hold a GPU through a DRA claim"),
    Flag("--kubernetes-enable-pod-uid", "…KUBERNETES_ENABLE_POD_UID", boolean, False, "add the label pod_uid"),
    Flag("--kubernetes-enable-pod-labels", "…KUBERNETES_ENABLE_POD_LABELS", boolean, False, "add the pod's labels"),
    Flag("--kubernetes-pod-label-allowlist-regex", "…KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", values.patterns, (),
         "only the pod labels that match one of these"),
    Flag("--debug", "…DEBUG", boolean, False, "log more"),
    Flag("--log-format", "…LOG_FORMAT", one_of("text", "json"), "text", "text or json"),
    Flag("--enable-dcgm-log", "…ENABLE_DCGM_LOG", boolean, False, "follow --dcgm-log-level"),
    Flag("--dcgm-log-level", "…DCGM_LOG_LEVEL", one_of(*DCGM_LOG_LEVELS), "NONE", "DEBUG and VERB are --debug"),
)  # fmt: skip

_NO_DUMPS = "nothing is dumped, but `dcgmi_py events` tells what happened"
_NO_CONTAINERS = "only the containers of pods are named, by -k"
_ALWAYS_WATCHED = "the engine always follows GPUs that are bound and unbound"
_FIXED_TIMEOUT = "a client has 10 s to send a request, and to read on"
_FIXED_HISTORY = "the engine keeps the samples that its metrics need"
_FIXED_JOB_FILES = "a job file may have 16 KiB and 64 jobs"

UNUSED = (
    _unused("-r --remote-hostengine-info", "DCGM_REMOTE_HOSTENGINE_INFO", this_node,
            "the engine reads this node's GPUs itself"),
    _unused("-s --switch-devices", "…OTHER_DEVICES_STR", values.devices, "every NVSwitch is monitored"),
    _unused("-p --cpu-devices", "…CPU_DEVICES_STR", values.devices, "every socket is monitored, and no single core"),
    _unused("--kubernetes-gpu-id-type", "…KUBERNETES_GPU_ID_TYPE", one_of("uid", "device-name"),
            "both kinds of id are always matched"),
    _unused("--kubernetes-pod-label-cache-size", "…KUBERNETES_POD_LABEL_CACHE_SIZE", str, "there is no such cache"),
    _unused("--container-labels", "…CONTAINER_LABELS", boolean, _NO_CONTAINERS),
    _unused("--container-runtime-socket", "DCGM_CONTAINER_RUNTIME_SOCKET", str, _NO_CONTAINERS),
    _unused("--hpc-job-mapping-max-file-bytes", "DCGM_HPC_JOB_MAPPING_MAX_FILE_BYTES", str, _FIXED_JOB_FILES),
    _unused("--hpc-job-mapping-max-job-id-bytes", "DCGM_HPC_JOB_MAPPING_MAX_JOB_ID_BYTES", str, _FIXED_JOB_FILES),
    _unused("--hpc-job-mapping-max-jobs-per-file", "DCGM_HPC_JOB_MAPPING_MAX_JOBS_PER_FILE", str, _FIXED_JOB_FILES),
    _unused("--enable-gpu-bind-unbind-watch", "…ENABLE_GPU_BIND_UNBIND_WATCH", boolean, _ALWAYS_WATCHED),
    _unused("--gpu-bind-unbind-poll-interval", "…GPU_BIND_UNBIND_POLL_INTERVAL", str, _ALWAYS_WATCHED),
    _unused("--disable-startup-validate", "DISABLE_STARTUP_VALIDATE", boolean, "the engine starts without a driver"),
    _unused("--dcgm-cleanup-timeout", "…DCGM_CLEANUP_TIMEOUT", str, "the engine always ends within 5 s"),
    _unused("--watch-max-keep-age", "…WATCH_MAX_KEEP_AGE", str, _FIXED_HISTORY),
    _unused("--watch-max-keep-samples", "…WATCH_MAX_KEEP_SAMPLES", str, _FIXED_HISTORY),
    _unused("--web-read-timeout", "…WEB_READ_TIMEOUT", str, _FIXED_TIMEOUT),
    _unused("--web-write-timeout", "…WEB_WRITE_TIMEOUT", str, _FIXED_TIMEOUT),
    _unused("--max-concurrent-scrapes", "…MAX_CONCURRENT_SCRAPES", str, "scrapes are answered from one cached page"),
    _unused("--health-require-gpus", "…HEALTH_REQUIRE_GPUS", boolean, "it is /ready that fails while no GPU answers"),
    _unused("--enable-exporter-metrics", "…ENABLE_EXPORTER_METRICS", boolean, "hostengine_* is always served"),
    _unused("--fake-gpus", "…USE_FAKE_GPUS", boolean, "it is --simulate that gives simulated GPUs"),
    _unused("--enable-pprof", "…ENABLE_PPROF", boolean, "the engine is not a Go program"),
    _unused("--dump-enabled", "…DUMP_ENABLED", boolean, _NO_DUMPS),
    _unused("--dump-directory", "…DUMP_DIRECTORY", str, _NO_DUMPS),
    _unused("--dump-retention", "…DUMP_RETENTION", str, _NO_DUMPS),
    _unused("--dump-compression", "…DUMP_COMPRESSION", boolean, _NO_DUMPS),
    _unused("--dump-min-interval", "…DUMP_MIN_INTERVAL", str, _NO_DUMPS),
    _unused("--dump-max-file-bytes", "…DUMP_MAX_FILE_BYTES", str, _NO_DUMPS),
    _unused("--dump-max-total-bytes", "…DUMP_MAX_TOTAL_BYTES", str, _NO_DUMPS),
    _unused("--dump-max-files", "…DUMP_MAX_FILES", str, _NO_DUMPS),
)  # fmt: skip

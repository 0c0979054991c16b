"""The metrics port: Prometheus text from the cache, as dcgm-exporter has it, and the two probes."""


class ExportError(Exception):
    """A file or a source of labels cannot be used. The message says where, and why."""

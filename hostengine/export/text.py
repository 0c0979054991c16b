"""Prometheus's text format. prometheus-client would add `_total` to dcgm-exporter's counters."""

from collections.abc import Iterable

from hostengine.core.inventory import Gpu

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def labels(**pairs: object) -> str:
    """Labels without their braces. One whose value is None is left out."""
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in pairs.items() if value is not None)


def of_gpu(gpu: Gpu | None, **more: object) -> str:
    """The labels of one of the engine's own series. One about the node has no GPU."""
    return labels(gpu=gpu.id, UUID=gpu.uuid or "", **more) if gpu else labels(**more)


def family(name: str, kind: str, help: str, samples: Iterable[tuple[str, float]]) -> str:
    """A metric's lines, from each series' labels and value. A metric with no series has none."""
    lines = "".join(f"{name}{{{text}}} {value}\n" if text else f"{name} {value}\n" for text, value in samples)
    return lines and f"# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}"

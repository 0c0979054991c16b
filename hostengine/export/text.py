"""Prometheus's text format. prometheus-client would add `_total` to dcgm-exporter's counters."""

from collections.abc import Iterable, Iterator

from hostengine.core.inventory import Gpu

Samples = Iterator[tuple[str, float]]  # Each series' labels and value.

_HELP_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n"})
_LABEL_ESCAPES = _HELP_ESCAPES | str.maketrans({'"': '\\"', "\0": "\ufffd", "\r": "\ufffd"})


def labels(**pairs: object) -> str:
    """Labels without their braces. One whose value is None is left out."""
    return ",".join(f'{name}="{str(v).translate(_LABEL_ESCAPES)}"' for name, v in pairs.items() if v is not None)


def of_gpu(gpu: Gpu | None, **more: object) -> str:
    """The labels of one of the engine's own series. One about the node has no GPU."""
    return labels(gpu=gpu.id, UUID=gpu.uuid or "", **more) if gpu else labels(**more)


def family(name: str, kind: str, help: str, samples: Iterable[tuple[str, float]]) -> str:
    """A metric's lines, with each set of labels once. A metric with no series has none."""
    lines = "".join(f"{name}{{{text}}} {v}\n" if text else f"{name} {v}\n" for text, v in dict(samples).items())
    return lines and f"# HELP {name} {help.translate(_HELP_ESCAPES)}\n# TYPE {name} {kind}\n{lines}"

"""Whether the GPUs have their settings back after a reset or a maintenance."""

from __future__ import annotations

from collections.abc import Container

from dcgmi_py import Client, Refused


def not_restored(client: Client, gpus: Container[int | None]) -> list[str]:
    """A sentence for each of these GPUs whose settings differ from its target, or cannot be read."""
    found = []
    for target in client.config_targets():
        gpu = target["gpu"]
        if gpu not in gpus:
            continue
        try:
            if drift := [name for name in client.config(gpu)["drift"] if name in target["target"]]:
                found.append(f"GPU {gpu} did not get {', '.join(drift)} back: `dcgmi_py events` says why.")
        except Refused as refusal:
            found.append(f"GPU {gpu} may not have its settings back: {refusal}.")
    return found

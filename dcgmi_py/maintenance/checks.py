"""Whether all has come back. Each check says what it has found, and returns an exit code."""

from __future__ import annotations

import time

from dcgmi_py import Client, ClientError, types
from dcgmi_py.exits import Exit
from dcgmi_py.maintenance import say
from dcgmi_py.restore_check import not_restored

FABRIC_S = 120
FABRIC = "DCGM_FI_DEV_FABRIC_MANAGER_STATUS"
NO_FABRIC = 0
JOINED = 3
UNFINISHED = {1: "has not started", 2: "is still under way"}


def check_gpus(client: Client, old_version: str | None, old_gpus: list[types.Gpu]) -> int:
    driver = client.driver()
    if driver["state"] != "attached":
        say(f"The driver is NOT attached: it is {driver['state']} ({driver['reason']}).")
        return Exit.NVML_NOT_LOADED
    version = driver["version"]
    gpus = client.gpus()
    if version == old_version:
        change = "as before"
    elif old_version:
        change = f"in place of {old_version}"
    else:
        change = "now"
    reporting = sum(gpu["state"] == "ok" for gpu in gpus)
    say(f"Driver {version} is attached {change}. GPUs that report: {reporting}.")
    code = 0
    for old in old_gpus:
        found = next((gpu for gpu in gpus if _is_same(old, gpu)), None)
        if not found or found["state"] != "ok":
            state = f"it is {found['state']} ({found['reason']})" if found else "it is not found"
            say(f"GPU {old['id']} at {old['pci_bus_id']} did not come back: {state}.")
            code = Exit.GPU_IS_LOST
    return code


def check_fabric(client: Client, signals: list[int]) -> int:
    deadline = time.monotonic() + FABRIC_S
    while True:
        gpus = (gpu["id"] for gpu in client.gpus() if gpu["state"] == "ok")
        readings = {gpu: client.readings(gpu, [FABRIC])["readings"][0] for gpu in gpus}
        supported = {gpu: reading for gpu, reading in readings.items() if reading["reason"] != "not_supported"}
        unready = {gpu: reading for gpu, reading in supported.items() if reading["value"] not in (NO_FABRIC, JOINED)}
        is_under_way = any(reading["value"] in UNFINISHED for reading in unready.values())
        if signals or time.monotonic() > deadline or not is_under_way:
            break
        time.sleep(1)
    for gpu, reading in unready.items():
        value = reading["value"]
        state = UNFINISHED.get(value, "has failed") if isinstance(value, int) else f"is unknown: {reading['reason']}"
        say(f"GPU {gpu}'s registration with the NVLink fabric {state}. Fabric Manager must be the driver's version.")
    if not unready:
        joined = sum(reading["value"] == JOINED for reading in readings.values())
        say(f"GPUs in the NVLink fabric: {joined}." if joined else "No GPU reports an NVLink fabric.")
    return Exit.GENERIC_ERROR if unready else 0


def check_settings(client: Client) -> int:
    try:
        troubles = not_restored(client, [gpu["id"] for gpu in client.gpus() if gpu["state"] == "ok"])
    except ClientError as error:
        troubles = [f"Whether the GPUs have their settings back is unknown: {error}."]
    for trouble in troubles:
        say(trouble)
    return Exit.GENERIC_ERROR if troubles else 0


def _is_same(old: types.Gpu, new: types.Gpu) -> bool:
    if old["uuid"]:
        return new["uuid"] == old["uuid"]
    return new["pci_bus_id"] == old["pci_bus_id"]

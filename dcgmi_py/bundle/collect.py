"""Asks the engine for the evidence, and notes what it could not get. Policies hold URLs, and are never asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dcgmi_py import Client, ClientError, Unreachable, types
from dcgmi_py.recordings import importance

MAX_UNANSWERED = 3  # In a row. After that the engine counts as gone, and is not waited for again.


class Evidence:
    """`files` are the documents by their path in the archive. `missing` has the reason for each that is not there."""

    def __init__(self, node: types.Node) -> None:
        self.files: dict[str, Any] = {"node.json": node}
        self.missing: dict[str, str] = {}
        self._unanswered = 0

    def add(self, path: str, ask: Callable[[], Any]) -> Any:
        """Returns the document, or None."""
        if self._unanswered >= MAX_UNANSWERED:
            self.missing[path] = "the engine had stopped answering"
            return None
        try:
            self.files[path] = ask()
            self._unanswered = 0
        except ClientError as error:
            self.missing[path] = str(error)
            self._unanswered = self._unanswered + 1 if isinstance(error, Unreachable) else 0
        return self.files.get(path)


def collect(client: Client, max_recordings: int) -> Evidence:
    evidence = Evidence(client.node())
    add = evidence.add
    add("health.json", client.node_health)
    add("incidents.json", client.incidents)
    add("journal.json", client.events)
    add("cards.json", client.cards)
    add("slots.json", client.slots)
    add("entities.json", client.entities)
    add("repairs.json", client.repairs)
    add("processes.json", client.processes)
    for diagnostic in add("diagnostics.json", client.diagnostics) or []:
        add(f"diagnostics/{diagnostic['id']}.json", partial(client.diagnostic, diagnostic["id"]))
    _add_recordings(evidence, client, max_recordings)
    _add_gpus(evidence, client)
    add("driver.json", client.driver)  # Last, since it decides whether nvidia-smi may run.
    return evidence


def _add_recordings(evidence: Evidence, client: Client, most: int) -> None:
    entries = evidence.add("recordings.json", client.recordings) or []
    ranked = sorted(entries, key=importance, reverse=True)
    for entry in ranked[:most]:
        evidence.add(f"recordings/{entry['id']}.json", partial(client.recording, entry["id"]))
    if left_out := len(ranked[most:]):
        evidence.missing["recordings/"] = f"{left_out} of {len(ranked)} are left out: raise --recordings"


def _add_gpus(evidence: Evidence, client: Client) -> None:
    def readings(gpu: int) -> dict[str, types.Reading]:
        return {names[each["field"]]: each for each in client.readings(gpu)["readings"]}

    names = {field["id"]: field["name"] for field in evidence.add("fields.json", client.fields) or []}
    for gpu in evidence.add("gpus.json", client.gpus) or []:
        folder = f"gpus/{gpu['id']}"
        if gpu["state"] != "ok":
            evidence.missing[f"{folder}/"] = f"the GPU is {gpu['state']}: {gpu['reason']}"
        elif names:
            evidence.add(f"{folder}/readings.json", partial(readings, gpu["id"]))
            evidence.add(f"{folder}/nvlinks.json", partial(client.nvlinks, gpu["id"]))

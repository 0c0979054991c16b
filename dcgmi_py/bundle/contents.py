"""What goes into a bundle."""

import time
from collections.abc import Sequence
from typing import Any

from dcgmi_py import Client, __version__
from dcgmi_py.bundle import criteria, redaction, smi
from dcgmi_py.bundle.collect import collect
from dcgmi_py.bundle.summary import summary

SMI = "nvidia-smi.xml"


def contents(
    client: Client, address: str | None, tokens: Sequence[str], max_recordings: int, mask_names: bool
) -> dict[str, Any]:
    """The documents, by their path in the archive. `tokens` are taken out wherever they stand."""
    evidence = collect(client, max_recordings)
    files = evidence.files
    try:
        smi.require_allowed(files["node.json"], files.get("driver.json"), address)
        files[SMI] = smi.query()
    except smi.NoReport as why:
        evidence.missing[SMI] = str(why)
    files["return-criteria.json"] = {"caveat": criteria.CAVEAT, "cards": criteria.judge_cards(files)}
    files["manifest.json"] = {
        "made": time.time(),
        "dcgmi_py_version": __version__,
        "names_masked": mask_names,
        "missing": [{"path": path, "reason": reason} for path, reason in evidence.missing.items()],
    }
    files.pop("fields.json", None)  # It only gave the readings their names.
    files = redaction.without_secrets(files, tokens)
    if mask_names:
        files = redaction.with_masked_names(files)
    return {"summary.html": summary(files), **files}

"""Each node's health and make-up, and where it differs from most of its peers."""

from collections import Counter
from typing import Any

from dcgmi_py import Client, ClientError
from dcgmi_py.fleet.rows import Row, show, show_errors, show_folded

MODEL = "gpu.model"
SHOWN = 5  # Incidents of a node.


def ask(client: Client) -> Row:
    health = client.node_health()
    driver = client.driver()
    facts: dict[str, str] = {"driver.state": driver["state"], "driver.version": driver["version"] or "unknown"}
    unread: list[str] = []
    try:
        found = client.expectation()
        facts |= facts_of(found["expect"])
        unread += found["unread"]
    except ClientError as error:  # The verdict must not be lost with the rest.
        unread.append(f"firmware and links: {error}")
    try:
        facts |= _nvlinks(client, unread)
    except ClientError as error:
        unread.append(f"NVLinks: {error}")
    facts.pop("gpu.driver_version", None)
    keys = ("entity", "rule", "severity", "message", "action")
    incidents = [{key: dict(incident).get(key) for key in keys} for incident in health["incidents"]]
    return {"overall": health["overall"], "incidents": incidents, "facts": facts, "unread": unread}


def _nvlinks(client: Client, unread: list[str]) -> dict[str, str]:
    counts = client.nvlink_counts()
    for each in counts:
        if each["reason"] not in (None, "not_supported", "disabled"):
            unread.append(f"NVLinks of gpu:{each['gpu']} ({each['reason']})")
    known = {each["gpu"]: each["up"] for each in counts if each["up"] is not None}
    if not known:
        return {}
    most = max(known.values())
    fewer = [f"{up} on gpu:{gpu}" for gpu, up in known.items() if up != most]
    return {"gpu.nvlinks_up": ", ".join([str(most), *fewer])}


def facts_of(expect: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Each property of a kind as text, with the entities that have a value of their own."""
    facts: dict[str, str] = {}
    for kind, section in expect.items():
        values = {key: [_text(value)] for key, value in section.items() if key != "named"}
        for name, own in section.get("named", {}).items():
            for key, value in own.items():
                values.setdefault(key, []).append(f"{_text(value)} on {name}")
        facts |= {f"{kind}.{key}": ", ".join(texts) for key, texts in values.items()}
    return facts


def _text(value: object) -> str:
    return "/".join(map(str, value)) if isinstance(value, list) else str(value)


def compare(rows: list[Row]) -> None:
    """Adds `odd` to each row. A node's peers have its model of GPU, so a fleet of two models is not all odd."""
    by_model: dict[str | None, list[Row]] = {}
    answered = [row for row in rows if not row["error"]]
    for row in answered:
        row["odd"] = {}
        by_model.setdefault(row["facts"].get(MODEL), []).append(row)
    for model, members in by_model.items():
        peers = members if model and len(members) > 1 else answered
        for key in sorted({key for peer in peers for key in peer["facts"]}):
            counts = Counter(peer["facts"].get(key) for peer in peers).most_common()
            usual, most = counts[0]
            is_tie = len(counts) > 1 and counts[1][1] == most
            for row in members:
                value = row["facts"].get(key)
                if is_tie or value != usual:
                    row["odd"][key] = {"value": value, "usual": None if is_tie else usual}


def is_good(row: Row) -> bool:
    return row["overall"] == "healthy" and not row["odd"]


def report(rows: list[Row]) -> None:
    answered = [row for row in rows if not row["error"]]
    show_folded(answered, _lines)
    show_errors(rows)
    bad = [row for row in answered if not is_good(row)]
    counts = f"{len(answered) - len(bad)} healthy and alike, {len(bad)} to look at, {len(rows) - len(answered)} unknown"
    show(f"Of {len(rows)}: {counts}.")
    if bad:
        worst = min(bad, key=lambda row: ("failure", "warning", row["overall"]).index(row["overall"]))
        show(f"Next: dcgmi_py recordings --show --host {worst['address']}, or `health --node` or `bundle` likewise.")


def _lines(row: Row) -> list[str]:
    facts = row["facts"]
    verdict = "healthy" if row["overall"] == "healthy" else row["overall"].upper()
    state = "" if facts["driver.state"] == "attached" else f" ({facts['driver.state']})"
    gpus = f"{facts.get('gpu.count', 'no')} x {facts.get(MODEL, 'GPU')}"
    lines = [f"{verdict}{', ODD' if row['odd'] else ''}, {gpus}, driver {facts['driver.version']}{state}"]
    incidents = sorted(row["incidents"], key=lambda incident: incident["severity"] != "failure")
    lines += [f"{each['severity']}: {each['entity'] or 'the node'}: {each['message']}" for each in incidents[:SHOWN]]
    if len(incidents) > SHOWN:
        lines.append(f"and {len(incidents) - SHOWN} more incidents")
    for key, odd in row["odd"].items():
        others = f"most have {odd['usual']}" if odd["usual"] else "others differ"
        lines.append(f"{key} is {odd['value'] or 'absent or unread'}, and {others}")
    if row["unread"]:
        lines.append(f"not compared: {'; '.join(row['unread'][:SHOWN])}")
    return lines

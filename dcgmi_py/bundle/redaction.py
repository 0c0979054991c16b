"""Takes secrets out of the evidence, and on request puts a label such as `user-1` in place of each name."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from xml.etree.ElementTree import Element

REMOVED = "[removed]"
URL = re.compile(r"\b[a-zA-Z][a-zA-Z0-9+.-]{0,20}://(?!docs\.nvidia\.com/)\S+")

KIND_BY_KEY = {
    **{key: key for key in ("user", "program", "job", "container", "pod", "namespace", "host")},
    "hostname": "host",
    "command": "program",
    "process_name": "program",
    "vm_name": "host",
}
# Their values are the engine's or the hardware's, and stay even if a user or a program has the same name.
FIXED_KEYS = {"uuid", "serial", "pci_bus_id", "kind", "state", "severity", "rule", "system", "verdict", "path"}
# Where the kernel and the engine put a name in a sentence. It may be the only place that has it.
IN_SENTENCES = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("program", r"\bname=(?!<unknown>)(.+?)(?=, |,?$)"),
        ("program", r"\b[Cc]omm[:=] ?\"?([^\s\"]+)"),
        ("program", r"(?:held by|\),) ([^,()]+) \(process \d+, "),
        ("user", r"\(process \d+, ([^)]+)\)"),
        ("user", r"\b(?:user|uid)[ =](\d+)"),
        ("job", r"\b[Jj]ob (\d[\w+]*)"),
        ("job", r"\b[Jj]ob '([^']+)'"),
        ("pod", r"(?<=\s)([a-z0-9-]*[a-z][a-z0-9-]*/[a-z0-9.-]*[a-z0-9])(?=[\s,:;)]|\.?$)"),  # NAMESPACE/NAME
        ("program", r"\bclient '([^']+)'"),
        ("program", r"(?:SIGBUS to|[Kk]illing) (.+?):\d+ "),
        ("host", r"\bthe host (\S+) is not known"),
        ("host", r"\b(?:is configured for|node named|request to reboot) '?([\w.-]*\w)"),  # Slurm's name for the node.
        ("host", r"\bwaiting for (\S+) to reboot"),
        ("host", r" (\S+) is not rebooted, because"),
        ("host", r"\b(?:mndiag on|engine at) (\S*\w)"),
    )
]
NUMBERED = re.compile(r"\b([Jj]ob '?|user |uid[ =]|\(process \d+, )(\d+)\b")


def rewrite(document: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy, with each plain value passed through `change` with its key."""
    if isinstance(document, dict):
        # A recording's `fields` are only numbers, and are most of a bundle.
        return {name: each if name == "fields" else rewrite(each, change, name) for name, each in document.items()}
    if isinstance(document, list):
        return [rewrite(each, change, key) for each in document]
    if isinstance(document, Element):
        copy = Element(document.tag, document.attrib)
        copy.text, copy.tail = change(document.tag, document.text), document.tail
        copy.extend(rewrite(child, change) for child in document)
        return copy
    return change(key, document)


def without_secrets(document: Any, tokens: Iterable[str]) -> Any:
    """The engine writes none. But a person's note or a site's check can hold anything."""
    known = list(filter(None, tokens))

    def change(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        for token in known:
            value = value.replace(token, REMOVED)
        return URL.sub(REMOVED, value)

    return rewrite(document, change)


def with_masked_names(document: Any) -> Any:
    """A name has the same label throughout, so that a reader can still follow one job."""
    labels = _labels(document)
    # A number is masked only where a sentence says what it is: job 79 must not change XID 79.
    words = sorted((name for name in labels if not name.isdigit()), key=len, reverse=True)
    any_name = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, words)) or '(?!)'})(?![^\W_])")

    def change(key: str, value: Any) -> Any:
        if key == "uid":
            return None
        if not isinstance(value, str) or key in FIXED_KEYS:
            return value
        if key in KIND_BY_KEY:
            return labels.get(value, value)
        value = any_name.sub(lambda match: labels[match[0]], value)
        return NUMBERED.sub(lambda match: match[1] + labels.get(match[2], match[2]), value)

    return rewrite(_without_free_text(document), change)


def _labels(document: Any) -> dict[str, str]:
    labels: dict[str, str] = {}
    counts = Counter[str]()

    def add(kind: str, name: str) -> None:
        if name.strip() and name not in labels:
            counts[kind] += 1
            labels[name] = f"{kind}-{counts[kind]}"
            if kind == "host" and not name[0].isdigit():
                labels.setdefault(name.partition(".")[0] or name, labels[name])

    def learn(key: str, value: Any) -> None:
        if isinstance(value, str) and key in KIND_BY_KEY:
            add(KIND_BY_KEY[key], value)
        elif isinstance(value, str) and key not in FIXED_KEYS:
            for kind, pattern in IN_SENTENCES:
                for name in pattern.findall(f" {value}"):
                    add(kind, name)

    rewrite(document, learn)
    return labels


def _without_free_text(document: Any) -> Any:
    """A person's note and a multi-node finding have names that nothing marks as such."""
    if isinstance(document, list):
        return [_without_free_text(each) for each in document]
    if not isinstance(document, dict):
        return document
    copy = {key: each if key == "fields" else _without_free_text(each) for key, each in document.items()}
    if isinstance(copy.get("acknowledged"), dict):
        copy["acknowledged"]["note"] = REMOVED
    if copy.get("kind") in ("slow_node", "faulty_node", "health_acknowledged"):
        copy["message"] = REMOVED
        if "note" in copy.get("data", ()):
            copy["data"]["note"] = REMOVED
    return copy

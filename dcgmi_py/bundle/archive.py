"""Packs the documents, and writes the archive whole or not at all."""

import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from xml.etree import ElementTree


def pack(folder: str, files: Mapping[str, object]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for path, document in files.items():
            content = _text(document).encode(errors="backslashreplace")
            member = tarfile.TarInfo(f"{folder}/{path}")
            member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _text(document: object) -> str:
    if isinstance(document, ElementTree.Element):
        return ElementTree.tostring(document, encoding="unicode")
    return document if isinstance(document, str) else json.dumps(document, indent=1) + "\n"


def write(path: str, content: bytes) -> None:
    """Only its owner can read it. Raises OSError."""
    descriptor, draft = tempfile.mkstemp(prefix=".bundle-", dir=os.path.dirname(path) or ".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)

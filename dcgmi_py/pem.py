"""Reads certificates and keys for OpenSSL, which has no limits. The engine and the client share this file."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dcgmi_py import memfd
from dcgmi_py.text import read_text

FILE_BYTES = 8 * 2**20  # A bundle can have hundreds of authorities, each also written out as text.


def read(path: str, failure: Callable[[str], Exception]) -> str:
    """OpenSSL refuses a bad byte outside the remarks."""
    return read_text(path, failure, FILE_BYTES, errors="replace", waits_for_pipe=True)


def load_certificate(context: ssl.SSLContext, cert: str, key: str, password: Callable[[], str] | str | None) -> None:
    """With an empty `key`, the key is in `cert`. A certificate in `key` is ignored."""
    with as_file(cert) as cert_path, as_file(key or cert) as key_path:
        context.load_cert_chain(cert_path, key_path, password)


@contextmanager
def as_file(text: str) -> Iterator[str]:
    """Its path. The ssl module takes a key only from a file, and it must not reach a disk."""
    in_memory = memfd.create("tls")
    with open(in_memory, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        yield f"/proc/self/fd/{in_memory}"

"""TLS and basic authentication for the metrics port, from a web configuration file in Prometheus's format."""

import asyncio
import base64
import hashlib
import os
import re
import ssl
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from dcgmi_py.text import read_text
from hostengine.core.errors import quoted
from hostengine.export import ExportError

CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
PEMS = ("cert", "key", "client_ca")  # Each is given in place, or as NAME_file.
WAITING_LOGINS = 16
REMEMBERED_LOGINS = 256

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{53}")
_HEADER = re.compile(r"(?!content-(length|type)|transfer-encoding|connection)[\w-]+", re.IGNORECASE | re.ASCII)
_VALUE = re.compile("[ -~]*")


class Tls(NamedTuple):
    cert: str
    key: str
    client_ca: str
    client_auth: ssl.VerifyMode
    versions: tuple[ssl.TLSVersion, ssl.TLSVersion]

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode, (context.minimum_version, context.maximum_version) = self.client_auth, self.versions
        with open(os.memfd_create("tls"), "w") as file:  # OpenSSL takes a certificate only from a file.
            print(self.key, self.cert, sep="\n", file=file, flush=True)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        if self.client_ca:
            # A bundle's remarks may name its authorities in any alphabet.
            context.load_verify_locations(cadata=self.client_ca.encode("ascii", "replace").decode())
        return context


class WebConfig(NamedTuple):
    tls: Tls | None = None
    users: tuple[tuple[str, str], ...] = ()  # Each with the bcrypt hash of its password.
    headers: tuple[tuple[bytes, bytes], ...] = ()

    @property
    def guards(self) -> list[str]:
        found = {"TLS": self.tls, "client certificates": self.tls and self.tls.client_auth, "passwords": self.users}
        return [name for name, is_on in found.items() if is_on]


def load(path: Path, known: WebConfig | None = None) -> WebConfig:
    """A key that is not understood is refused, since ignoring it could leave the port open."""
    try:
        top = _section(_document(path), "the file", ("tls_server_config", "basic_auth_users", "http_server_config"))
        users = _texts(top.get("basic_auth_users"), "basic_auth_users")
        if bad := [user for user, hashed in users.items() if not _BCRYPT.fullmatch(hashed)]:
            raise ValueError(f"the password of {quoted(bad[0])} must be a bcrypt hash, of cost 4 to 16")
        http = _section(top.get("http_server_config"), "http_server_config", ("http2", "headers"))
        headers = _texts(http.get("headers"), "headers")
        if bad := [name for name, text in headers.items() if not (_HEADER.fullmatch(name) and _VALUE.fullmatch(text))]:
            raise ValueError(f"the header {quoted(bad[0])} cannot be set to that")
        tls = _tls(path.parent, top.get("tls_server_config"))
        if tls and not (known and known.tls == tls):
            tls.context()
    except ssl.SSLError:
        raise ExportError(f"{path}: the certificates must be PEM, with their own key and no passphrase") from None
    except ValueError as error:
        raise ExportError(f"{path}: {error}") from None
    config = WebConfig(tls, tuple(users.items()), tuple((k.encode(), v.encode()) for k, v in headers.items()))
    if known and (dropped := [guard for guard in known.guards if guard not in config.guards]):  # More likely a slip.
        raise ExportError(f"{path} no longer asks for {' or '.join(dropped)}: restart the engine if that is meant")
    return config


def _document(path: Path) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):  # Every value stays text.
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
                ((name, _),) = Counter(key.value for key, _ in node.value).most_common(1)
                raise ValueError(f"{quoted(name)} is given twice")
            return mapping

    try:
        return yaml.load(read_text(path, ExportError), Loader)
    except (yaml.YAMLError, RecursionError, OverflowError) as error:  # Its text quotes the line, which may hold a key.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise ExportError(f"{path}, line {line}: this is not YAML ({getattr(error, 'problem', 'bad text')})") from None


def _section(found: Any, name: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if found in (None, "", "null", "~"):
        return {}
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be keys with their values")
    if keys is not None and (unknown := [key for key in found if key not in keys]):
        raise ValueError(f"{quoted(unknown[0])} is not supported in {name}, which takes {', '.join(keys)}")
    return found


def _texts(found: Any, name: str, keys: Collection[str] | None = None) -> dict[str, str]:
    section = _section(found, name, keys)
    if bad := [key for key, value in section.items() if not (key.isprintable() and isinstance(value, str))]:
        raise ValueError(f"{quoted(bad[0])} in {name} must be a printable name with a single value")
    return section


def _tls(folder: Path, found: Any) -> Tls | None:
    keys = (*PEMS, *(f"{name}_file" for name in PEMS), "client_auth_type", "min_version", "max_version")
    if not (given := _texts(found, "tls_server_config", keys)):
        return None

    def choice(key: str, choices: dict[str, Any], default: str) -> Any:
        if (name := given.get(key) or default) not in choices:
            raise ValueError(f"{key} must be one of {', '.join(choices)}, not {quoted(name)}")
        return choices[name]

    def pem(name: str) -> str:
        file = given.get(f"{name}_file")
        return read_text(folder / file, ExportError) if file else given.get(name, "")

    cert, key, client_ca = map(pem, PEMS)
    client_auth = choice("client_auth_type", CLIENT_AUTH, "NoClientCert")
    versions = choice("min_version", VERSIONS, "TLS12"), choice("max_version", VERSIONS, "TLS13")
    if not (cert and key):
        raise ValueError("tls_server_config needs cert_file and key_file")
    if bool(client_ca) != bool(client_auth):
        raise ValueError("client_ca_file and a client_auth_type that verifies go together")
    if versions[0] > versions[1]:
        raise ValueError("min_version is above max_version")
    return Tls(cert, key, client_ca, client_auth, versions)


class Logins:
    """bcrypt is slow on purpose, so it runs off the loop, one check at a time, and a good login is remembered."""

    def __init__(self, users: tuple[tuple[str, str], ...]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in users}
        self._good: set[bytes] = set()
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def status(self, authorization: bytes) -> int:
        """200, 401, or 429 if too many wait to be checked."""
        if not self._hashes or (digest := hashlib.sha256(authorization).digest()) in self._good:
            return 200
        scheme, _, encoded = authorization.partition(b" ")
        if scheme.lower() != b"basic":
            return 401
        if self._waiting >= WAITING_LOGINS:
            return 429
        self._waiting += 1
        try:
            async with self._turn:
                if digest not in self._good and not await asyncio.to_thread(self._is_good, encoded):
                    return 401
                self._good = {digest} if len(self._good) >= REMEMBERED_LOGINS else self._good | {digest}
                return 200
        finally:
            self._waiting -= 1

    def _is_good(self, encoded: bytes) -> bool:
        import bcrypt

        try:
            user, _, password = base64.b64decode(encoded).partition(b":")
            # An unknown user takes as long as a known one. bcrypt looks at 72 bytes.
            matches = bcrypt.checkpw(password[:72], self._hashes.get(user) or next(iter(self._hashes.values())))
        except ValueError:
            return False
        return matches and user in self._hashes

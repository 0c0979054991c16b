"""The section tls_server_config of a web configuration."""

import ipaddress
import ssl
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from dcgmi_py import pem
from dcgmi_py.text import read_text
from hostengine.export import ExportError, openssl
from hostengine.export.schema import YamlSection, one_of


class ClientAuth(NamedTuple):
    mode: ssl.VerifyMode
    checks_issuer: bool


CLIENT_AUTH = {
    "NoClientCert": ClientAuth(ssl.CERT_NONE, False),
    "RequestClientCert": ClientAuth(ssl.CERT_OPTIONAL, False),
    "RequireAnyClientCert": ClientAuth(ssl.CERT_REQUIRED, False),
    "RequireClientCert": ClientAuth(ssl.CERT_REQUIRED, False),
    "VerifyClientCertIfGiven": ClientAuth(ssl.CERT_OPTIONAL, True),
    "RequireAndVerifyClientCert": ClientAuth(ssl.CERT_REQUIRED, True),
}
TLS12 = ssl.TLSVersion.TLSv1_2
TLS13 = ssl.TLSVersion.TLSv1_3
VERSIONS = {"TLS10": ssl.TLSVersion.TLSv1, "TLS11": ssl.TLSVersion.TLSv1_1, "TLS12": TLS12, "TLS13": TLS13}
# Go's names, with OpenSSL's.
CURVES = {"CurveP256": "P-256", "CurveP384": "P-384", "CurveP521": "P-521", "X25519": "X25519"}
TLS13_SUITES = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256")
SUITES = {
    **{name: name for name in TLS13_SUITES},
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256": "ECDHE-ECDSA-AES128-GCM-SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384": "ECDHE-ECDSA-AES256-GCM-SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256": "ECDHE-ECDSA-CHACHA20-POLY1305",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA": "ECDHE-ECDSA-AES128-SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA": "ECDHE-ECDSA-AES256-SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256": "ECDHE-RSA-AES128-GCM-SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384": "ECDHE-RSA-AES256-GCM-SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256": "ECDHE-RSA-CHACHA20-POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA": "ECDHE-RSA-AES128-SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA": "ECDHE-RSA-AES256-SHA",
    "TLS_RSA_WITH_AES_128_GCM_SHA256": "AES128-GCM-SHA256",
    "TLS_RSA_WITH_AES_256_GCM_SHA384": "AES256-GCM-SHA384",
    "TLS_RSA_WITH_AES_128_CBC_SHA": "AES128-SHA",
    "TLS_RSA_WITH_AES_256_CBC_SHA": "AES256-SHA",
}
HTTP2_SUITES = ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256")


class TlsSection(YamlSection):
    cert: str = ""
    cert_file: str = ""
    key: str = ""
    key_file: str = ""
    client_ca: str = ""
    client_ca_file: str = ""
    client_auth_type: Annotated[str, one_of(CLIENT_AUTH)] = "NoClientCert"
    client_allowed_sans: list[str] | None = None
    min_version: Annotated[str, one_of(VERSIONS)] = "TLS12"
    max_version: Annotated[str, one_of(VERSIONS)] = "TLS13"
    cipher_suites: list[Annotated[str, one_of(SUITES)]] = Field(default_factory=list)
    prefer_server_cipher_suites: bool = True
    curve_preferences: list[Annotated[str, one_of(CURVES)]] = Field(default_factory=list)


class Tls(NamedTuple):
    cert: str
    key: str
    client_ca: str
    client_auth: ClientAuth
    allowed_sans: tuple[str, ...]
    min_version: ssl.TLSVersion
    max_version: ssl.TLSVersion
    suites: tuple[str, ...]
    prefers_own_suites: bool
    curves: tuple[str, ...]

    @property
    def tls12_suites(self) -> list[str]:
        return [suite for suite in self.suites if suite not in TLS13_SUITES]

    @property
    def lowest_version(self) -> ssl.TLSVersion:
        if self.suites and not self.tls12_suites:
            return TLS13
        return max(self.min_version, TLS12)

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.min_version < TLS12:
            found.append("min_version is taken as TLS12, since older versions are not served")
        if self.client_auth.checks_issuer and not self.client_ca:
            found.append("there is no client_ca_file, so a certificate from any of the system's authorities is good")
        if self.client_auth.mode != ssl.CERT_NONE and not self.client_auth.checks_issuer:
            found.append("this client_auth_type takes a certificate that anyone can make")
        return found

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        pem.load_certificate(context, self.cert, self.key, password="")
        self._limit_algorithms(context)
        self._limit_clients(context)
        return context

    def _limit_algorithms(self, context: ssl.SSLContext) -> None:
        context.minimum_version = self.lowest_version
        context.maximum_version = self.max_version
        if self.tls12_suites:
            context.set_ciphers(":".join(self.tls12_suites))
        tls13_suites = [suite for suite in self.suites if suite in TLS13_SUITES]
        if tls13_suites:
            openssl.set_tls13_suites(context, tls13_suites)
        if not self.prefers_own_suites:
            context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
        if self.curves:
            openssl.set_curves(context, self.curves)
            if not self.suites:  # Python's own list allows a key exchange that uses no curve.
                usual = (suite["name"] for suite in context.get_ciphers() if suite["kea"] == "kx-ecdhe")
                context.set_ciphers(":".join(usual))

    def _limit_clients(self, context: ssl.SSLContext) -> None:
        context.verify_mode = self.client_auth.mode
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, client_ca need not hold a root.
        if self.client_ca:
            # A bundle's remarks may name its authorities in any alphabet.
            context.load_verify_locations(cadata=self.client_ca.encode("ascii", "replace").decode())
        elif self.client_auth.checks_issuer:
            context.load_default_certs(ssl.Purpose.CLIENT_AUTH)
        elif self.client_auth.mode != ssl.CERT_NONE:
            openssl.accept_any_issuer(context)
        if self.allowed_sans:
            context.sslobject_class = _connection_class_for(self.allowed_sans)


def read(section: TlsSection, folder: Path, offers_http2: bool) -> Tls:
    """Reads the PEM files, and refuses keys that contradict each other."""
    tls = Tls(
        cert=_read_pem(folder, section.cert_file) or section.cert,
        key=_read_pem(folder, section.key_file) or section.key,
        client_ca=_read_pem(folder, section.client_ca_file) or section.client_ca,
        client_auth=CLIENT_AUTH[section.client_auth_type],
        allowed_sans=tuple(section.client_allowed_sans or ()),
        min_version=VERSIONS[section.min_version],
        max_version=VERSIONS[section.max_version],
        suites=tuple(SUITES[name] for name in dict.fromkeys(section.cipher_suites)),
        prefers_own_suites=section.prefer_server_cipher_suites,
        curves=tuple(CURVES[name] for name in dict.fromkeys(section.curve_preferences)),
    )
    if not tls.cert:
        raise ValueError("tls_server_config needs cert_file or cert")
    if not tls.key:
        raise ValueError("tls_server_config needs key_file or key")
    if tls.client_ca and not tls.client_auth.checks_issuer:
        raise ValueError("the client CA would not be checked: give client_auth_type: RequireAndVerifyClientCert")
    if tls.allowed_sans and tls.client_auth.mode == ssl.CERT_NONE:
        raise ValueError("client_allowed_sans would not be checked: give client_auth_type: RequireAndVerifyClientCert")
    if section.client_allowed_sans == []:
        raise ValueError("client_allowed_sans is empty, so no client could connect")
    if tls.max_version < TLS12:
        raise ValueError("max_version must be TLS12 or TLS13, since older versions are not served")
    if tls.max_version < tls.lowest_version:
        raise ValueError("max_version is TLS12, but min_version or cipher_suites allows only TLS13")
    has_http2_suite = any(SUITES[name] in tls.suites for name in HTTP2_SUITES)
    if offers_http2 and tls.tls12_suites and tls.min_version < TLS13 and not has_http2_suite:
        raise ValueError(f"cipher_suites needs {' or '.join(HTTP2_SUITES)}, unless http_server_config has http2: false")
    return tls


def _read_pem(folder: Path, file: str) -> str:
    if not file:
        return ""
    text = read_text(folder / file, ExportError, errors="replace")  # OpenSSL refuses a bad byte outside the remarks.
    if not text.strip():  # For client_ca, it must not come to mean the system's authorities.
        raise ValueError(f"{folder / file} is empty")
    return text


def _connection_class_for(allowed: tuple[str, ...]) -> type[ssl.SSLObject]:
    class Connection(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            if _alternative_names(self).isdisjoint(allowed):
                raise ssl.SSLCertVerificationError("the client's certificate has none of client_allowed_sans")

    return Connection


def _alternative_names(connection: ssl.SSLObject) -> set[object]:
    names: set[object] = set()
    for entry in (connection.getpeercert() or {}).get("subjectAltName", ()):
        match entry:
            case ("DNS" | "email" | "URI", name):
                names.add(name)
            case ("IP Address", str(address)) if address != "<invalid>":
                names.add(str(ipaddress.ip_address(address)))  # In its short form.
    return names

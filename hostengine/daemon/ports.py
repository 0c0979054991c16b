"""The two listening ports."""

import errno
import logging
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dcgmi_py import pem
from dcgmi_py.locations import join_address
from hostengine.api.server import serve
from hostengine.daemon import StartError
from hostengine.engine import Engine
from hostengine.export.app import Exporter
from hostengine.export.page import RELOAD_S, SETTLE_S, Page
from hostengine.export.polled import Polled
from hostengine.export.web_config import WebConfig
from hostengine.options import Address

log = logging.getLogger(__name__)


class MetricsPort:
    """Follows its web configuration and the certificates in it, so that a renewal needs no restart."""

    def __init__(self, listener: socket.socket, path: Path | None) -> None:
        self.config = load_web_config(path) if path else WebConfig()
        self._listener = listener
        self._path = path

    def open(self, engine: Engine, page: Page, headers: Sequence[tuple[bytes, bytes]]) -> None:
        exporter = Exporter(engine.node, page, self.config)
        server = serve(exporter, self._listener, headers, self._tls(), shortcut=exporter.answer_at_once)

        def reloaded() -> None:
            old = self.config
            self.config = file.value or old
            if self.config != old:
                exporter.set_web_config(self.config)
                self._log_config()
            if self.config.tls != old.tls:
                server.set_tls(self._tls())

        path = self._path
        if path:
            file = Polled(
                "web_config", lambda: load_web_config(path, self.config), RELOAD_S, reloaded, self.config, SETTLE_S
            )
            page.sources.append(file)
            self._log_config()
        else:
            log.info("the metrics port has no TLS and no passwords: --web-config-file sets them up")

    def _tls(self) -> ssl.SSLContext | None:
        return self.config.tls.context() if self.config.tls else None

    def _log_config(self) -> None:
        if self.config.guards:
            log.info("%s guards the metrics with %s", self._path, ", ".join(self.config.guards))
        for warning in self.config.warnings:
            log.warning("%s: %s", self._path, warning)


def load_web_config(path: Path, known: WebConfig | None = None) -> WebConfig:
    from hostengine.export import web

    return web.load(path, known)


def listen(address: Address, flag: str) -> socket.socket:
    host, port = address
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        causes = {
            errno.EADDRINUSE: "the port is in use by another engine, DCGM or dcgm-exporter. To run beside them, "
            f"give this one its own ports, as in {flag} {join_address(host, port + 1)}",
            errno.EACCES: "a port below 1024 needs root",
        }
        cause = causes.get(getattr(error, "errno", 0), error)
        raise StartError(f"cannot listen on {join_address(host, port)}: {cause}") from None


def load_tls(certificate: str, key: str | None, admin_ca: str | None = None) -> ssl.SSLContext:
    def refuse_passphrase() -> NoReturn:
        raise StartError(f"the key in {key} has a passphrase: give one without")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    cert_text = _read_pem("--tls-cert", certificate)
    key_text = _read_pem("--tls-key", key) if key else ""
    try:
        pem.load_certificate(context, cert_text, key_text, refuse_passphrase)
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartError(f"cannot load --tls-cert {certificate} and --tls-key {key}: {cause}") from None
    if admin_ca:
        context.verify_mode = ssl.CERT_OPTIONAL  # Readers and the token's holder need none.
        try:
            with pem.as_file(_read_pem("--tls-admin-ca", admin_ca)) as path:
                context.load_verify_locations(path)
        except ssl.SSLError:
            raise StartError(f"cannot load --tls-admin-ca {admin_ca}: it is not a PEM certificate") from None
    return context


def _read_pem(flag: str, path: str) -> str:
    return pem.read(path, lambda cause: StartError(f"cannot load {flag}: {cause}"))

"""Certificates and keys mean what they would if OpenSSL read their files itself."""

import ssl
from contextlib import suppress

import pytest
import trustme

from dcgmi_py import transport
from hostengine.daemon.ports import load_tls

AUTHORITY = trustme.CA()
CURRENT = AUTHORITY.issue_cert("node")
KEY = CURRENT.private_key_pem.bytes()
CERTIFICATE = CURRENT.cert_chain_pems[0].bytes()


def served_certificate(context):
    trusting = ssl.create_default_context()
    AUTHORITY.configure_trust(trusting)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trusting.wrap_bio(down, up, server_hostname="node")
    server = context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert(binary_form=True)


@pytest.mark.parametrize(
    ("certificate", "key"),
    [(CERTIFICATE, AUTHORITY.cert_pem.bytes() + KEY), (CERTIFICATE + KEY, None)],
    ids=["another in the key's file", "the key in its file"],
)
def test_the_certificate_is_the_one_in_its_own_file(tmp_path, certificate, key):
    (tmp_path / "cert").write_bytes(certificate)
    (tmp_path / "key").write_bytes(key or b"")
    context = load_tls(str(tmp_path / "cert"), key and str(tmp_path / "key"))
    assert served_certificate(context) == ssl.PEM_cert_to_DER_cert(CERTIFICATE.decode())


def test_a_bundle_of_authorities_may_be_larger_than_other_files(tmp_path):
    bundle = tmp_path / "bundle"
    bundle.write_bytes(b"# As `openssl x509 -text` describes each.\n" * 50_000 + AUTHORITY.cert_pem.bytes())
    assert len(transport._load_tls(str(bundle), None, None, object()).get_ca_certs()) == 1

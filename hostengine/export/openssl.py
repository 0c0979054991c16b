"""What OpenSSL can do, and Python's ssl module has no call for."""

import _ssl
import ctypes
import ssl
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_long, c_void_p
from typing import Any

SSL_CTRL_SET_GROUPS_LIST = 92

# OpenSSL keeps only its address, so it must outlive every context.
_ACCEPT_ANY = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda _store, _argument: 1)


def set_curves(context: ssl.SSLContext, names: Sequence[str]) -> None:
    control = _function("SSL_CTX_ctrl", "curve_preferences")
    if not control(_address(context), SSL_CTRL_SET_GROUPS_LIST, c_long(0), c_char_p(":".join(names).encode())):
        raise ValueError(f"{ssl.OPENSSL_VERSION} does not have all of curve_preferences")


def set_tls13_suites(context: ssl.SSLContext, names: Sequence[str]) -> None:
    set_suites = _function("SSL_CTX_set_ciphersuites", "the TLS 1.3 suites in cipher_suites")
    if not set_suites(_address(context), c_char_p(":".join(names).encode())):
        raise ValueError(f"{ssl.OPENSSL_VERSION} does not have the TLS 1.3 suites in cipher_suites")


def accept_any_issuer(context: ssl.SSLContext) -> None:
    """The client must still prove that it has its certificate's key."""
    _function("SSL_CTX_set_cert_verify_callback", "this client_auth_type")(_address(context), _ACCEPT_ANY, None)


def _function(name: str, purpose: str) -> Any:
    """From the very library that the ssl module is linked to."""
    library = ctypes.CDLL(getattr(_ssl, "__file__", None))
    if sys.implementation.name != "cpython" or not hasattr(library, name):
        raise ValueError(f"{purpose} can be enforced only by a CPython that has OpenSSL as a shared library")
    return getattr(library, name)


def _address(context: ssl.SSLContext) -> c_void_p:
    """In CPython, the SSL_CTX pointer is the first member after the object's header."""
    return c_void_p.from_address(id(context) + object.__basicsize__)

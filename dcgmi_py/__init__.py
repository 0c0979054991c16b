"""A typed client for hostengine's REST API. The shapes of its answers are in `dcgmi_py.types`."""

from dcgmi_py.client import Client
from dcgmi_py.errors import ClientError, Refused, Unreachable
from dcgmi_py.version import __version__

__all__ = ["Client", "ClientError", "Refused", "Unreachable", "__version__"]

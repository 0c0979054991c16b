"""A typed client for hostengine's REST API. The shapes of its answers are in `dcgmi_py.types`."""

from dcgmi_py.errors import ClientError, Refused, Unreachable
from dcgmi_py.version import __version__

__all__ = ["Client", "ClientError", "Refused", "Unreachable", "__version__"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.client import Client
else:

    def __getattr__(name: str) -> object:
        """The engine shares this package's types, and has no use for the client or `http.client`."""
        if name != "Client":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dcgmi_py.client import Client

        return Client

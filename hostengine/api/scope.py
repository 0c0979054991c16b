"""Our own keys in each request's ASGI scope. The connection sets the first two, and the guard the last."""

HAS_CERTIFICATE = "hostengine.has_certificate"
CONNECTION = "hostengine.connection"
CALLER = "hostengine.caller"

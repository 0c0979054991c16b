"""Defaults that the client and the engine share."""

LEASE_WAIT_S = 300  # An attach or a detach waits this long for a multi-node diagnostic, unless told otherwise.

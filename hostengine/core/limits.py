"""Limits on what clients can ask for. docs/limits.md lists them."""

BODY_BYTES = 2**20
NAME_LENGTH = 255
LIST_LENGTH = 1024  # Entities or fields in one request.

GROUPS = 1024
FIELD_GROUPS = 1024
WATCHES = 1024
EVENTS = 10_000
EVENT_PAGE = 1000

# For the admins, and again for all other callers together.
STREAMS = 64
STREAMED_VALUES_PER_S = 40_000  # Fields, times GPUs and instances, over the interval.
DRIVER_READS = 8  # At a time.

USER_CHANGES = 4  # At a time, by all who are not admins.
QUEUE_S = 10  # How long a read or a change waits for its place.

THRESHOLDS = 32  # In one policy, as are the actions.
ACTIONS = 8
INJECTION_S = 3600
JOB_NAME_LENGTH = 64
RUNNING_JOBS = 256
JOBS = 1024
PROCESSES = 256
RESERVATIONS = 1024  # Held and waiting.
HOLD_S = 86_400
QUEUED_S = 366 * 86_400

# For each caller who is not an admin.
USER_GROUPS = 64  # And as many field groups and watches, which last as long.
USER_GROUP_S = 14 * 86_400
USER_RESERVATIONS = 64
USER_JOBS = 64
USER_RUNNING_JOBS = 32
USER_JOB_S = 62 * 86_400

DIAGNOSTICS = 100  # Reports that are kept.
RUNNING_DIAGNOSTICS = 64
PARAMETERS = 100
LEASE_S = 300  # From one renewal to the next.
WAIT_S = 86_400  # Of an attach or a detach, for a lease.
GPUS_PER_NODE = 64
RENDEZVOUS_LENGTH = 2048
OPERATION_S = 3600  # For an unbind, a bind or a reset.
CLOCK_MHZ = 100_000

MIN_INTERVAL_S = 0.01
MAX_INTERVAL_S = 86_400
MAX_AGE_S = 31 * 86_400

SAMPLE_BYTES = 16
HISTORY_BYTES = 256 * 2**20
USER_HISTORY_BYTES = 64 * 2**20  # The part of that which all who are not admins may take together.

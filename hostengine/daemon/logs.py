"""Logs through a thread, so that a stalled reader of stderr costs log lines and not monitoring."""

import json
import logging
import logging.handlers
import queue
from datetime import UTC, datetime

BACKLOG = 10_000


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat()
        return json.dumps({"time": time, "level": record.levelname, "msg": super().format(record)})


def start_logging(simulated: bool, as_json: bool, debug: bool) -> logging.handlers.QueueListener:
    records: queue.Queue[logging.LogRecord] = queue.Queue(BACKLOG)
    handler = logging.handlers.QueueHandler(records)
    message = "[simulated] %(message)s" if simulated else "%(message)s"
    if as_json:
        handler.setFormatter(JsonFormatter(message))
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {message}"))
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    set_debug(debug)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It would log each URL, and a webhook's is a secret.
    listener = logging.handlers.QueueListener(records, logging.StreamHandler())
    listener.start()
    return listener


def set_debug(debug: bool) -> None:
    logging.getLogger("hostengine").setLevel(logging.DEBUG if debug else logging.INFO)

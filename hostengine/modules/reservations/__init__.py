"""Who has been given which GPUs, and who waits for some."""

from hostengine.modules.reservations.queue import Quota
from hostengine.modules.reservations.reservations import Reservations
from hostengine.modules.reservations.stored import RESERVATIONS, Reservation

__all__ = ["RESERVATIONS", "Quota", "Reservation", "Reservations"]

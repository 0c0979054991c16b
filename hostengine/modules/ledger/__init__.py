"""Who has held each GPU, how busy they kept it, and the energy that it took."""

from hostengine.modules.ledger.module import Ledger, Peers
from hostengine.modules.ledger.report import Question

__all__ = ["Ledger", "Peers", "Question"]

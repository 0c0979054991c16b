"""The engine's command line."""

from hostengine.options.engine import Options, parse
from hostengine.options.values import Address

__all__ = ["Address", "Options", "parse"]

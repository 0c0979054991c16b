"""The event loop that owns the core, and does its I/O."""

from hostengine.engine.loop import About, Engine

__all__ = ["About", "Engine"]

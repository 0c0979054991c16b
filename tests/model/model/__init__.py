"""What the docs promise, written plainly. Nothing in this package imports the engine."""

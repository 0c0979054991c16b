"""The live view: `feeds` asks the engine, `frame` lays out the answers, and `screen` has the terminal."""

"""One module for each subcommand. A command parses, asks the engine and prints, and holds no logic of the engine."""

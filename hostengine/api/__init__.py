"""The REST API. It translates between HTTP and the engine, and decides nothing."""

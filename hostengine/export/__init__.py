"""The metrics port: Prometheus text from the cache, and the two probes."""

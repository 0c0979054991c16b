"""The simulated libnvidia-ml."""

"""Slurm and Kubernetes, behind one interface. Each is loaded only where it is used."""

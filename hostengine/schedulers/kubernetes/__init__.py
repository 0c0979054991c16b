"""Kubernetes, through its API server. Other packages use `scheduler`, `settings` and `client`."""

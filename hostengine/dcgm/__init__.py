"""DCGM's binary protocol, as a front end on the services. Nothing here is loaded before its first client."""

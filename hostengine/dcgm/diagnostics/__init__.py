"""DCGM's requests for a diagnostic, and its responses, to and from ours."""

"""What `diag` and `mndiag` are made of."""

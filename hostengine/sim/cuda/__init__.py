"""Stands where CuPy and NCCL do, with NumPy. Its clock counts the work done, so a figure is the same in every run."""

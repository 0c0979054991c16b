"""The driver process: the only code that calls NVML. It is never shut down, only killed."""

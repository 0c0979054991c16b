"""The work of `dcgmi_py slurm`. The engine shares `nodes` and `reason`."""

"""A simulated machine. It replaces libnvidia-ml and the sysfs tree, and all the rest runs as it does on a real one."""


class SimulationError(Exception):
    pass

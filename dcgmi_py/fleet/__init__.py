"""`dcgmi_py fleet`: asks many engines at once, and joins their answers."""

"""The archive for a ticket or a return, which `dcgmi_py bundle` writes."""

"""Noticing that cards and the module come and go. sysfs is the truth, and a uevent only a reason to look sooner."""

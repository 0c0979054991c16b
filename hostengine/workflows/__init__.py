"""Work of many steps, which is stored and goes on after a restart or a reboot."""

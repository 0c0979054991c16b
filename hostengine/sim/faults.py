"""What can be wrong with a simulated card that still answers. Each is a number, and 0 or absent is no fault."""

# These end with a reset or a rebind.
PASSING = {
    "sbe": "corrected ECC errors",
    "dbe": "uncorrected ECC errors",
    "replays": "PCIe replays",
    "remap_pending": "1 if a row waits to be remapped",
    "recovery_action": "what the driver asks for: 1 is a reset, 2 a reboot",
    "throttled_ms": "time with the clocks held down by heat",
    "links_down": "how many NVLinks are down",
    "nvlink_crc": "CRC errors on NVLink 0",
    "nvlink_replays": "replays on NVLink 0",
}
LASTING = {
    "temperature": "the GPU's temperature in C",
    "memory_temperature": "the memory's temperature in C",
    "clock_events": "NVML's mask of reasons that hold the clocks down: 128 is the power brake",
    "retired_pages": "pages retired after single-bit errors",
    "remapped_rows": "rows remapped after uncorrected errors",
    "remap_failed": "1 if a row could not be remapped",
    "unrepairable": "1 if memory cannot be repaired",
    "sram": "1 if SRAM errors are over their threshold",
    "inforom_corrupt": "1 if the InfoROM fails its checksum",
    "fabric_state": "1 if the fabric's registration has not started, 2 if it is under way",
    "power_limit_cap": "watts that a higher power limit is cut to, without an error",
    "pcie_width": "the lanes that the PCIe link has come up with",
    "bit_flip": "1 if each write to the GPU's memory flips a bit",
    "wrong_product": "N if every Nth matrix product is wrong",
    "slow_gpu": "the per cent of their speed that memory and products have",
    "slow_link": "the per cent of their speed that copies to the host, to peers and to other nodes have",
    "bad_link": "1 if those copies flip a bit",
    "work_hangs": "1 if work on the GPU never ends, while NVML still answers",
    "memory_taken": "the per cent of the memory that CUDA cannot have",
    "reset_fails": "1 if the card refuses a PCI reset",
    "settings_fail": "1 if every change of a setting fails",
}
FAULTS = PASSING | LASTING

"""The fields that a report is made of, by their names in it."""

from hostengine.core.fields import find_field, named

GAUGES = {
    "power_w": named("POWER_USAGE"),
    "sm_percent": named("GPU_UTIL"),
    "memory_percent": named("MEM_COPY_UTIL"),
    "memory_used_mib": named("FB_USED"),
    "sm_clock_mhz": named("SM_CLOCK"),
    "memory_clock_mhz": named("MEM_CLOCK"),
    "pcie_tx_bytes_s": find_field("DCGM_FI_PROF_PCIE_TX_BYTES").id,
    "pcie_rx_bytes_s": find_field("DCGM_FI_PROF_PCIE_RX_BYTES").id,
}
ENERGY = named("TOTAL_ENERGY_CONSUMPTION")
ERRORS = {
    "single_bit_ecc": named("ECC_SBE_VOL_TOTAL"),
    "double_bit_ecc": named("ECC_DBE_VOL_TOTAL"),
    "pcie_replays": named("PCIE_REPLAY_TOTAL"),
}
THROTTLES = {
    name: named(f"{name.upper()}_VIOLATION")
    for name in ("power", "thermal", "reliability", "board_limit", "low_util", "sync_boost")
}
COUNTERS = (ENERGY, *ERRORS.values(), *THROTTLES.values())

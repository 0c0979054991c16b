# yaml-language-server: $schema=../docs/reference/config.schema.json
# An example for `hostengine --config`, on a node with eight H100s. docs/config-file.md has the keys.
flags:
  collect_interval: 1000
  log_format: text

# Write your own on a good node, with `dcgmi_py expect`. On any other hardware this one makes the node a failure.
expect:
  gpu:
    count: 8
    model: NVIDIA H100 80GB HBM3
    pcie_generation: 5
    pcie_width: 16

# These change the GPUs, at each boot, attach, reset and reload. docs/settings.md has the keys.
settings:
  - {gpus: all, persistence_mode: true}
  # - {model: H100, power_limit_w: 500, on_drift: undo}
  # - {gpus: ["0000:1a:00.0"], compute_mode: exclusive_process}

thresholds:
  thermal_throttling: {percent: 10}

groups:
  - {name: first-half, entities: [0, 1, 2, 3]}

health_watches:
  - {group: first-half, systems: [all]}

watches:
  - {fields: [DCGM_FI_DEV_GPU_TEMP, DCGM_FI_DEV_POWER_USAGE], interval_s: 5, max_age_s: 3600}

policies:
  - conditions: {health: failure, max_temperature_c: 85}

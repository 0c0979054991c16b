# For compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [../grafana/alerts.yml]
scrape_configs:
  - job_name: hostengine
    static_configs:
      - targets: [hostengine:9400]

# Scrapes the engine on this machine. For a cluster, list each node's port 9400.
global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: hostengine
    static_configs:
      - targets: ["127.0.0.1:9400"]

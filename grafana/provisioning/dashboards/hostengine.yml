apiVersion: 1
providers:
  - name: hostengine
    folder: GPUs
    type: file
    options:
      path: /etc/grafana/dashboards

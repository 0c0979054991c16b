# One node with Prometheus and Grafana: docker compose -f deploy/compose.yaml up --build
# With HOSTENGINE_SYSFS=rw before that, root may reset, unbind and bind a GPU.
name: hostengine
services:
  hostengine:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [--host-root, /host, --driver-root, /host]
    restart: unless-stopped
    # A GPU that is bound later has a device node that no fixed list could name.
    privileged: true
    pid: host
    uts: host
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - /:/host:ro,rslave
      # Before Docker 25, `ro` does not reach the mounts below a folder, and /sys is one.
      - /sys:/host/sys:${HOSTENGINE_SYSFS:-ro}
      # A privileged container has a writable /sys of its own, and Docker drops `ro` from a mount at /sys itself.
      - /sys/bus:/sys/bus:ro
      - /sys/devices:/sys/devices:ro
      # NVML asks nvidia-persistenced's socket. The daemon makes its folder anew at each start, so this is the parent.
      - /run:/run:ro,rslave
      # The API, for dcgmi_py on the host. A published port would be open to the other containers too.
      - /run/hostengine:/run/hostengine
      - /dev:/dev
      - state:/var/lib/hostengine

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../grafana/alerts.yml:/etc/grafana/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  state:
  prometheus:
  grafana:

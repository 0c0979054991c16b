# docs/kubernetes.md says what each level of repair is granted.

image:
  repository: hostengine # Built from deploy/Dockerfile, and pushed to your registry.
  tag: "" # By default the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the driver may be on the node. The first that has it counts: the GPU Operator's, or else the host's own.
driverRoots: [/run/nvidia/driver, /]
kubeletRoot: /var/lib/kubelet

# The text of the configuration file, as from `--set-file config=FILE`. A change rolls the pods.
config: ""
# The text of the counters file. Without it, the built-in counters are used.
counters: ""

# What labels a GPU's series, beside its pod's name, namespace and container.
pods:
  dra: true # Pods that hold a GPU through a DRA claim.
  # Each of these three lets the engine list all pods of the cluster.
  labels: false
  uid: false
  virtualGpus: false

# Show the node's health as conditions of its Node. `allowReset` and a repair from `drain` on imply it. A dry run
# writes nothing.
nodeConditions: false
# Let root on the node reset, unbind and bind a GPU. A repair from `reset` on implies it.
allowReset: false

repair:
  level: "off" # off, dry-run, drain, reset or reboot. Each includes those before it.
  drain: taint # taint or cordon.
  gpuNodes: nvidia.com/gpu.present=true # The nodes that the breaker counts.
  rebootSentinel: /run/reboot-required # The file that kured watches. /var/run is /run.

# DCGM's protocol on port 5555, for pods such as a dcgm-exporter in remote mode. It has no TLS and no credentials, so
# whoever reaches the pod can read. The socket on the node serves it in any case.
dcgm:
  enabled: false
  allowChangesFrom: [] # Networks from which anyone may change the GPUs, the driver and policies.

# Holds each pod to its own node, which RBAC cannot. It is installed only if the engine may change something.
admissionPolicy:
  enabled: true

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects on.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  endpoint: {} # More keys of the endpoint, such as scheme, tlsConfig and basicAuth.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for the sidecar that loads Grafana's dashboards.
dashboards:
  enabled: false
  namespace: "" # By default the release's.
  labels: {grafana_dashboard: "1"}
  annotations: {}

# By default nvidia.com/gpu.deploy.client=true. The GPU Operator changes that label before a driver upgrade or a MIG
# change, and waits for the pod to go.
nodeSelector: {}
affinity: {}
# The engine's own taint is always tolerated.
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}
hostNetwork: false
probes: http # tcp, if the metrics port has TLS or passwords.
resources:
  requests: {cpu: 100m, memory: 192Mi}
  # A diagnostic runs a CUDA process for each GPU in this container, and the kernel would kill the engine with them.
  # The number is an estimate, and has not been measured on GPUs.
  limits: {memory: 16Gi}

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

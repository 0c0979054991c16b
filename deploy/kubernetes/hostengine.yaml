# For a cluster with NVIDIA's GPU Operator. docs/deploy.md says what to change without it, or with an older one.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostengine
  namespace: gpu-operator
spec:
  selector:
    matchLabels: {app: hostengine}
  template:
    metadata:
      labels: {app: hostengine}
      annotations: {kubectl.kubernetes.io/default-container: hostengine}
    spec:
      # The Operator changes this label before a driver upgrade or a MIG change, and waits for the pod to go.
      nodeSelector:
        nvidia.com/gpu.deploy.client: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: hostengine/drained, operator: Exists}
      priorityClassName: system-node-critical
      serviceAccountName: hostengine
      hostPID: true # NVML and /proc show only the processes of their caller's namespace.
      terminationGracePeriodSeconds: 15
      containers:
        - name: hostengine
          image: &image hostengine:0.1.0 # Built from deploy/Dockerfile, and pushed to your registry.
          args:
            - --kubernetes
            - --host-root=/host
            - --driver-root=/host/run/nvidia/driver # The Operator's driver,
            - --driver-root=/host # or else one that the host has installed.
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9400}
          # Not /ready: a node without a driver is the one that most needs to be scraped.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            # A diagnostic runs a CUDA process for each GPU here, and the kernel would kill the engine with them.
            limits: {memory: 16Gi}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # The Operator mounts its driver anew at each upgrade, and this passes that on.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # `readOnly` does not reach the mounts below a folder, and /sys is one.
            - {name: sys, mountPath: /host/sys, readOnly: true}
            # A privileged container has a writable /sys of its own.
            - {name: sys-bus, mountPath: /sys/bus, readOnly: true}
            - {name: sys-devices, mountPath: /sys/devices, readOnly: true}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            - {name: socket, mountPath: /run/hostengine} # The API, for dcgmi_py on the node.
            - {name: devices, mountPath: /dev}
            - {name: state, mountPath: /var/lib/hostengine}
            - {name: kubelet, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
          terminationMessagePath: /var/lib/hostengine/termination-log # The usual one is under /dev.
        # NVML asks nvidia-persistenced's socket, in a folder that the daemon makes anew at each start. A mount would
        # keep the old folder, so this keeps a link to it, in whichever driver root has the daemon.
        - name: persistenced-link
          image: *image
          command:
            - sh
            - -c
            - |
              while true; do
                folder=/host/run/nvidia/driver/run/nvidia-persistenced
                [ -S "$folder/socket" ] || folder=/host/run/nvidia-persistenced
                ln -sfn "$folder" /run/nvidia-persistenced
                sleep 2
              done
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: host-run, mountPath: /host/run, readOnly: true, mountPropagation: HostToContainer}
            - {name: run, mountPath: /run}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: host-run, hostPath: {path: /run}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: sys-bus, hostPath: {path: /sys/bus}}
        - {name: sys-devices, hostPath: {path: /sys/devices}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: socket, hostPath: {path: /run/hostengine, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev}}
        - {name: state, hostPath: {path: /var/lib/hostengine, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet/pod-resources}}
---
apiVersion: v1
kind: Service
metadata:
  name: hostengine
  namespace: gpu-operator
  labels: {app: hostengine}
spec:
  clusterIP: None
  selector: {app: hostengine}
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hostengine
  namespace: gpu-operator

{{- $may := include "hostengine.may" . | fromYaml }}
{{- $hasFiles := or .Values.config .Values.counters }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "hostengine.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "hostengine.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "hostengine.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: hostengine
        checksum/config: {{ sha256sum .Values.config | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      nodeSelector: {{- .Values.nodeSelector | default (dict "nvidia.com/gpu.deploy.client" "true") | toYaml | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      tolerations:
        # Without this, a pod that is replaced on a drained node could never return the node.
        - {key: hostengine/drained, operator: Exists}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      serviceAccountName: {{ include "hostengine.name" . }}
      hostPID: true # NVML and /proc show only the processes of their caller's namespace.
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: 15
      containers:
        - name: hostengine
          {{- include "hostengine.image" . | nindent 10 }}
          args:
            - --kubernetes
            - --host-root=/host
            {{- range .Values.driverRoots }}
            - {{ printf "--driver-root=/host%s" . | trimSuffix "/" | quote }}
            {{- end }}
            {{- if .Values.config }}
            - --config=/etc/hostengine/config/hostengine.yaml
            {{- end }}
            {{- if .Values.counters }}
            - --collectors=/etc/hostengine/config/counters.csv
            {{- end }}
            {{- if .Values.pods.dra }}
            - --kubernetes-enable-dra
            {{- end }}
            {{- if .Values.pods.labels }}
            - --kubernetes-enable-pod-labels
            {{- end }}
            {{- if .Values.pods.uid }}
            - --kubernetes-enable-pod-uid
            {{- end }}
            {{- if .Values.pods.virtualGpus }}
            - --kubernetes-virtual-gpus
            {{- end }}
            {{- if $may.useScheduler }}
            - --scheduler=kubernetes
            - --repair={{ include "hostengine.level" . }}
            - --kubernetes-drain={{ .Values.repair.drain }}
            - {{ printf "--kubernetes-gpu-nodes=%s" .Values.repair.gpuNodes | quote }}
            - {{ printf "--reboot-sentinel=%s" .Values.repair.rebootSentinel | quote }}
            {{- end }}
            {{- if .Values.dcgm.enabled }}
            - --dcgm-listen=:5555
            {{- end }}
            {{- range .Values.dcgm.allowChangesFrom }}
            - {{ printf "--dcgm-allow-changes=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9400}
            {{- if .Values.dcgm.enabled }}
            - {name: dcgm, containerPort: 5555}
            {{- end }}
          {{- /* Not /ready: a node without a driver is the one that most needs to be scraped. */}}
          {{- $probe := ternary "httpGet: {path: /health, port: metrics}" "tcpSocket: {port: metrics}" (eq .Values.probes "http") }}
          readinessProbe:
            {{ $probe }}
          livenessProbe:
            {{ $probe }}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # The Operator mounts its driver anew at each upgrade, and this passes that on.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # `readOnly` does not reach the mounts below a folder. A reset writes to /sys, and a reboot to /run.
            - {name: sys, mountPath: /host/sys, readOnly: {{ not $may.reset }}}
            - {name: host-run, mountPath: /host/run, readOnly: {{ not $may.reboot }}, mountPropagation: HostToContainer}
            # A privileged container has a writable /sys of its own.
            - {name: sys-bus, mountPath: /sys/bus, readOnly: true}
            - {name: sys-devices, mountPath: /sys/devices, readOnly: true}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            - {name: socket, mountPath: /run/hostengine} # The API, for dcgmi_py on the node.
            - {name: devices, mountPath: /dev}
            - {name: state, mountPath: /var/lib/hostengine}
            - {name: kubelet, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $hasFiles }}
            - {name: config, mountPath: /etc/hostengine/config, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          terminationMessagePath: /var/lib/hostengine/termination-log # The usual one is under /dev.
        # NVML asks nvidia-persistenced's socket, in a folder that the daemon makes anew at each start. A mount would
        # keep the old folder, so this keeps a link to it, in whichever driver root has the daemon.
        - name: persistenced-link
          {{- include "hostengine.image" . | nindent 10 }}
          command:
            - sh
            - -c
            - |
              while true; do
                for root in "$@" ""; do
                  folder=/host${root%/}/run/nvidia-persistenced
                  [ -S "$folder/socket" ] && break
                done
                ln -sfn "$folder" /run/nvidia-persistenced
                sleep 2
              done
            - sh
            {{- range .Values.driverRoots }}
            - {{ quote . }}
            {{- end }}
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
        - {name: kubelet, hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletRoot | clean | quote }}}}
        {{- if $hasFiles }}
        - {name: config, configMap: {name: {{ include "hostengine.name" . }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

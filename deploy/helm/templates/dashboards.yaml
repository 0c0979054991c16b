{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "hostengine.name" . }}-dashboards
  namespace: {{ .Values.dashboards.namespace | default .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.dashboards.labels (include "hostengine.labels" . | fromYaml) | toYaml | nindent 4 }}
  annotations: {{- toYaml .Values.dashboards.annotations | nindent 4 }}
data:
  {{- /* The sidecar writes all ConfigMaps' files into one folder. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  hostengine-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}

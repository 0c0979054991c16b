{{- if or .Values.config .Values.counters }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "hostengine.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
data:
  hostengine.yaml: {{ toJson .Values.config }}
  counters.csv: {{ toJson .Values.counters }}
{{- end }}

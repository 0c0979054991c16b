{{- if .Values.dcgm.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "hostengine.name" . | trunc 58 | trimSuffix "-" }}-dcgm
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  internalTrafficPolicy: Local # A client must reach the engine of its own node.
  selector: {{- include "hostengine.selector" . | nindent 4 }}
  ports:
    - {name: dcgm, port: 5555, targetPort: dcgm}
{{- end }}

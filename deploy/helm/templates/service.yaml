apiVersion: v1
kind: Service
metadata:
  name: {{ include "hostengine.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "hostengine.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}

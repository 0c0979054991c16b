{{- $may := include "hostengine.may" . | fromYaml -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "hostengine.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
{{- if or .Values.pods.dra $may.listPods $may.useScheduler }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "hostengine.clusterName" . }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
rules:
  {{- if or .Values.pods.dra $may.taintDevices }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  {{- end }}
  {{- if $may.listPods }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
  {{- if $may.useScheduler }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  {{- end }}
  {{- if $may.setConditions }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- if $may.patchNodes }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if $may.evict }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- if $may.taintDevices }}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, create, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}
  labels: {{- include "hostengine.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "hostengine.clusterName" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "hostengine.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- if $may.setConditions }}
---
# A Node has no namespace, and its events go into `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "hostengine.clusterName" . }}
  namespace: default
  labels: {{- include "hostengine.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}
  namespace: default
  labels: {{- include "hostengine.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "hostengine.clusterName" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "hostengine.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{- $may := include "hostengine.may" . | fromYaml }}
{{- if and .Values.admissionPolicy.enabled (or $may.setConditions $may.patchNodes) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "hostengine.clusterName" . }}-nodes
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      # A change of the status can carry labels and annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  failurePolicy: Fail
  matchConditions:
    {{- include "hostengine.isEngine" . | nindent 4 }}
  variables:
    {{- include "hostengine.ownNode" . | nindent 4 }}
    {{- range $age, $node := dict "new" "object" "old" "oldObject" }}
    - {name: {{ $age }}Metadata, expression: "dyn({{ $node }}.metadata)"}
    - {name: {{ $age }}Labels, expression: "{{ $node }}.metadata.?labels.orValue({})"}
    - {name: {{ $age }}Annotations, expression: "{{ $node }}.metadata.?annotations.orValue({})"}
    - {name: {{ $age }}Spec, expression: "dyn({{ $node }}.spec)"}
    - {name: {{ $age }}Status, expression: "dyn({{ $node }}.status)"}
    - name: {{ $age }}OtherTaints
      expression: {{ $node }}.spec.?taints.orValue([]).filter(t, t.key != 'hostengine/drained' || t.effect != 'NoSchedule')
    - name: {{ $age }}OtherConditions
      expression: {{ $node }}.status.?conditions.orValue([]).filter(c, !(c.type in ['HostengineFailure', 'HostengineWarning']))
    {{- end }}
    - name: pausedLabels
      {{- if $may.reset }}
      # For a reset, the GPU Operator's pods that hold the GPUs are paused and resumed. One that is off stays off.
      expression: >-
        ['device-plugin', 'dcgm', 'dcgm-exporter', 'gpu-feature-discovery']
        .map(name, 'nvidia.com/gpu.deploy.' + name)
        .filter(key, [variables.oldLabels, variables.newLabels].all(
          labels, key in labels && labels[key] in ['true', 'paused-for-gpu-reset']))
      {{- else }}
      expression: "[]"
      {{- end }}
  validations:
    - message: hostengine may change only the node of the pod that its token is bound to
      expression: object.metadata.name == variables.node
    - message: hostengine may change only its own label
      expression: {{ include "hostengine.sameExcept" (list "variables.newLabels" "variables.oldLabels" "(['hostengine/drained'] + variables.pausedLabels)") }}
    - message: hostengine may change only its own annotations
      expression: {{ include "hostengine.sameExcept" (list "variables.newAnnotations" "variables.oldAnnotations" "['hostengine/reason', 'hostengine/cordoned']") }}
    - message: hostengine may change no other metadata
      expression: {{ include "hostengine.sameExcept" (list "variables.newMetadata" "variables.oldMetadata" "['labels', 'annotations', 'managedFields']") }}
    - message: hostengine may change only taints and the cordon in a node's spec
      expression: {{ include "hostengine.sameExcept" (list "variables.newSpec" "variables.oldSpec" "['taints', 'unschedulable']") }}
    - message: hostengine may change only its own taint, with the effect NoSchedule
      expression: variables.newOtherTaints == variables.oldOtherTaints
    - message: hostengine may change only conditions in a node's status
      expression: {{ include "hostengine.sameExcept" (list "variables.newStatus" "variables.oldStatus" "['conditions']") }}
    - message: hostengine may change only its own conditions
      expression: variables.newOtherConditions == variables.oldOtherConditions
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}-nodes
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  policyName: {{ include "hostengine.clusterName" . }}-nodes
  validationActions: [Deny]
{{- end }}

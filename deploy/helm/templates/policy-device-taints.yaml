{{- if and .Values.admissionPolicy.enabled (include "hostengine.may" . | fromYaml).taintDevices }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "hostengine.clusterName" . }}-device-taints
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
  failurePolicy: Fail
  matchConditions:
    {{- include "hostengine.isEngine" . | nindent 4 }}
  variables:
    {{- include "hostengine.ownNode" . | nindent 4 }}
    - name: spec
      expression: "(request.operation == 'DELETE' ? oldObject : object).spec"
  validations:
    # NVIDIA's driver names each pool for its node.
    - message: hostengine may taint only the GPUs of its own node
      expression: >-
        variables.node != '' &&
        variables.spec.?deviceSelector.?driver.orValue('') == 'gpu.nvidia.com' &&
        variables.spec.?deviceSelector.?pool.orValue('') == variables.node
    - message: hostengine may use only its own device taint, with the effect NoSchedule
      expression: variables.spec.taint.key == 'hostengine/excluded' && variables.spec.taint.effect == 'NoSchedule'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}-device-taints
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  policyName: {{ include "hostengine.clusterName" . }}-device-taints
  validationActions: [Deny]
{{- end }}

{{- if and .Values.admissionPolicy.enabled (include "hostengine.may" . | fromYaml).setConditions }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "hostengine.clusterName" . }}-events
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  {{- include "hostengine.policyScope" . | nindent 2 }}
  validations:
    - message: hostengine may write events only about its own node
      expression: >-
        variables.node != '' &&
        object.involvedObject.?kind.orValue('') == 'Node' &&
        object.involvedObject.?name.orValue('') == variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}-events
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  policyName: {{ include "hostengine.clusterName" . }}-events
  validationActions: [Deny]
{{- end }}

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
  failurePolicy: Fail
  matchConditions:
    {{- include "hostengine.isEngine" . | nindent 4 }}
  variables:
    {{- include "hostengine.ownNode" . | nindent 4 }}
  validations:
    # Without `dyn`, the server also checks this against the Event of events.k8s.io, and warns.
    - message: hostengine may write events only about its own node
      expression: >-
        variables.node != '' &&
        dyn(object).involvedObject.?kind.orValue('') == 'Node' &&
        dyn(object).involvedObject.?name.orValue('') == variables.node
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

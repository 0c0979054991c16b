{{- if and .Values.admissionPolicy.enabled (include "hostengine.may" . | fromYaml).evict }}
# An Eviction names a pod, but not its node. So the second policy is given each pod of the namespace as a parameter.
# It selects on a label, so that nobody else's evictions pay for that, and the first makes the engine set the label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "hostengine.clusterName" . }}-eviction-label
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  failurePolicy: Fail
  matchConditions:
    {{- include "hostengine.isEngine" . | nindent 4 }}
  variables:
    {{- include "hostengine.ownNode" . | nindent 4 }}
  validations:
    - message: hostengine may evict only with a token that is bound to its own node
      expression: variables.node != ''
    - message: hostengine must label its evictions app.kubernetes.io/managed-by=hostengine
      expression: object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'hostengine'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}-eviction-label
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  policyName: {{ include "hostengine.clusterName" . }}-eviction-label
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "hostengine.clusterName" . }}-evictions
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/managed-by: hostengine}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  failurePolicy: Fail
  matchConditions:
    {{- include "hostengine.isEngine" . | nindent 4 }}
    - name: is-the-evicted-pod
      expression: params.metadata.name == request.name
  variables:
    {{- include "hostengine.ownNode" . | nindent 4 }}
  validations:
    - message: hostengine may evict only the pods of its own node
      expression: has(params.spec.nodeName) && params.spec.nodeName == variables.node
    # The parameters come from a cache, and another pod of the same name may have started elsewhere since.
    - message: hostengine must give the pod's UID as a precondition of its eviction
      expression: object.?deleteOptions.?preconditions.?uid.orValue('') == params.metadata.uid
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "hostengine.clusterName" . }}-evictions
  labels: {{- include "hostengine.labels" . | nindent 4 }}
spec:
  policyName: {{ include "hostengine.clusterName" . }}-evictions
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
{{- end }}

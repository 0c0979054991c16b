# Only for --kubernetes-enable-pod-labels, --kubernetes-enable-pod-uid, --kubernetes-virtual-gpus and
# --kubernetes-enable-dra.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostengine
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hostengine
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hostengine}
subjects:
  - {kind: ServiceAccount, name: hostengine, namespace: gpu-operator}

# Where the sandboxes run. Whoever may create pods in a namespace can read its secrets, so the keys are in another.
apiVersion: v1
kind: Namespace
metadata:
  name: atoll-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: atoll-sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# The listener takes calls, so a call that fails was stopped by the caller's own policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: listener
  namespace: atoll-sandboxes
spec:
  podSelector:
    matchLabels: { atoll.role: listener }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 7412
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: atoll
  namespace: atoll-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # An exec over a WebSocket begins as a GET, and newer servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: atoll
  namespace: atoll-sandboxes
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: atoll }
subjects:
  - { kind: ServiceAccount, name: atoll, namespace: atoll }

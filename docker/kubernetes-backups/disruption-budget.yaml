# A shard has two copies, so nodes must be drained one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pserver
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: pserver}

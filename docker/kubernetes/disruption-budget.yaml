apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fuseline
spec:
  maxUnavailable: 1
  # A pod that cannot start must not keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: fuseline
